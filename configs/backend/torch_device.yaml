# Workers decode, and features are computed for the whole batch on the training device, as in NeMo.
name: torch_device
pool: process       # or thread
decoder: soundfile  # or torchcodec, which torchaudio.load uses
