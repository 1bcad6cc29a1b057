# The same graph, with features on the CPU even when there is a GPU.
name: dali_cpu
reader: auto  # or native, or external
