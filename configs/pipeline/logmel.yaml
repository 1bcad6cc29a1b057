# The front end of NeMo 2.5's Conformer, without dither. Stages run in the order written.
name: logmel
decode: {}
downmix: {}
resample:
  rate_hz: 16000
preemphasis:
  coefficient: 0.97
spectrogram:
  n_fft: 512
  win_length: 400  # 25 ms
  hop_length: 160  # 10 ms
  window: hann_symmetric  # or hann_periodic
  padding: zero  # or reflect
mel:
  n_mels: 80
  min_hz: 0
  max_hz: null  # null: half the sample rate
  scale: slaney  # or htk
log:
  floor: 0
  offset: 5.960464477539063e-08  # 2^-24
  base: e  # or 10
normalise:
  epsilon: 1.0e-05
