"""Any loader and any step in, a Result out."""
