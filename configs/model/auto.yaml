# conformer_large on a GPU, conformer_tiny on the CPU.
name: auto
