# A DataLoader, with torchaudio transforms in its workers.
name: torch
pool: process       # or thread, for any torch backend
decoder: soundfile  # or torchcodec, which torchaudio.load uses; for torch and torch_device
