defaults:
  - override backend: torch_fast
  - override model: custom
  - _self_

model:
  _target_: examples.parts.Encoder
  width: 128

pipeline:
  clip:
    _target_: examples.parts.Clip
    _after_: resample
    limit: 0.8

loader:
  buckets: 10
