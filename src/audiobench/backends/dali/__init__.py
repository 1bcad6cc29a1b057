"""The DALI backend: the only code that imports DALI."""
