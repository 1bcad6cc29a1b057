# The same features as torch, from kernels that are tuned for one CPU core.
name: torch_fast
pool: process  # or thread
