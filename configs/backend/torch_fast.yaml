# The same features as torch, from kernels that are tuned for one CPU core.
name: torch_fast
pool: process   # or thread
features: host  # or device, for torch_fast: workers only decode, and the training device does the rest
