# A DataLoader, with torchaudio transforms in its workers.
name: torch
