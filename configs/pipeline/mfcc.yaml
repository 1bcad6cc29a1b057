# 13 cepstral coefficients of 40 mel bands, normalised per clip. Stages run in the order written.
name: mfcc
decode: {}
downmix: {}
resample:
  rate_hz: 16000
preemphasis:
  coefficient: 0.97
spectrogram:
  n_fft: 512
  win_length: 400
  hop_length: 160
  window: hann_symmetric
  padding: zero
mel:
  n_mels: 40
  min_hz: 20
  max_hz: null
  scale: htk
log:
  floor: 0
  offset: 5.960464477539063e-08  # 2^-24
  base: e
dct:
  n_mfcc: 13
normalise:
  epsilon: 1.0e-05
