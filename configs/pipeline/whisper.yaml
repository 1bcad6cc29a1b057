# Whisper's front end: every clip is padded or cut to 30 s. Stages run in the order written.
name: whisper
decode: {}
downmix: {}
resample:
  rate_hz: 16000
fix_length:
  samples: 480000  # 30 s
spectrogram:
  n_fft: 400
  win_length: 400
  hop_length: 160
  window: hann_periodic
  padding: reflect
mel:
  n_mels: 80  # large-v3 has 128
  min_hz: 0
  max_hz: null
  scale: slaney
log:
  floor: 1.0e-10
  offset: 0
  base: 10
dynamic_range:
  below_peak: 8
  shift: 4
  scale: 0.25
