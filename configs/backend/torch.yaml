# A DataLoader, with torchaudio transforms in its workers.
name: torch
pool: process       # or thread
decoder: soundfile  # or torchcodec, which torchaudio.load uses
