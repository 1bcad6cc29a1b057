"""A script that waits at its training loader, and loads or trains only when `tune` or `compare` asks."""
