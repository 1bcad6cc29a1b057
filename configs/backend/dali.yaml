# A DALI graph with its own readers. Features are computed on the GPU if there is one.
name: dali
