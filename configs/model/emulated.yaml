# A step of known length, to test a CPU node or a disk without the model. On CUDA it occupies the GPU.
name: emulated
step_ms: 100            # of model=emulated, like the next two: the step's fixed part
ms_per_audio_second: 0  # added for each padded second of audio in the batch
host_share: 0           # the share of the step that runs Python and holds the GIL
