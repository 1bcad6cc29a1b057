# logmel with the usual random stages, drawn afresh for each clip. Stages run in the order written.
name: augmented
decode: {}
downmix: {}
resample:
  rate_hz: 16000
speed:
  factors: [0.9, 1.0, 1.1]
gain:
  min_db: -6
  max_db: 6
noise:  # white; the range is of the signal-to-noise ratio
  min_db: 10
  max_db: 40
dither:
  amplitude: 1.0e-05
preemphasis:
  coefficient: 0.97
spectrogram:
  n_fft: 512
  win_length: 400
  hop_length: 160
  window: hann_symmetric
  padding: zero
mel:
  n_mels: 80
  min_hz: 0
  max_hz: null
  scale: slaney
log:
  floor: 0
  offset: 5.960464477539063e-08  # 2^-24
  base: e
normalise:
  epsilon: 1.0e-05
spec_augment:
  frequency_masks: 2
  frequency_bins: 27  # the widest
  time_masks: 10
  time_share: 0.05    # the widest, as a share of the clip
