# A DALI graph. Features are computed on the GPU if there is one.
name: dali
reader: auto  # native: DALI's own readers; external: encoded bytes fed from Python; auto: native where it can serve
dont_use_mmap: true  # false: DALI's own readers map files, and one that is then cut short ends the process
