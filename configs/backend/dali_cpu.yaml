# The same graph, with features on the CPU even when there is a GPU.
name: dali_cpu
reader: auto  # or native, or external
dont_use_mmap: true  # false: its own readers map files, and one that is then cut short ends the process
