"""The PyTorch backend: torchaudio transforms in DataLoader workers."""
