# Mono samples at one rate, for models with a learned front end. Stages run in the order written.
name: waveform
decode: {}
downmix: {}
resample:
  rate_hz: 16000
