defaults:
  - _self_
  - backend: torch
  - data: auto
  - pipeline: logmel
  - model: auto

recipe: null          # a NeMo training YAML, whose data, loader and pipeline are taken; other keys win over it

data:
  path: null          # a folder, manifest, table, shards, pattern or URL, or a [list,of,them]; null: the built-in corpus
  manifest: null      # of a NeMo tarred set, if it does not lie beside the tars
  audio_column: null  # of a table, or a webdataset's field; null: found by its name or type
  text_column: null   # the transcript's column or field; or its number, in a list with no header
  ignore_columns: []  # columns that look like a segment's bounds, and are not
  weights: null       # one for each entry of path: its share of an epoch's clips
  repeats: null       # how many times each entry of path comes in an epoch
  window_seconds: null  # cut longer clips into windows of this length
  truncate_seconds: null  # cut each longer clip to one stretch of this length, from a random start
  store: auto         # time a sample that is kept as wav, flac, opus or features; auto: as it is
  on_error: fail      # or skip: leave bad clips out, and list them
  cache: auto         # the page cache while timing: warm, cold, or auto (cold if the corpus exceeds memory)
  cache_dir: null     # for the built-in corpus and converted samples; null: the user's cache folder
  sample_clips: 2048  # the most clips to convert when timing another layout
  sample_shards: auto # the most shards that a timed run looks into; auto: 32, or 8 remote ones

loader:
  workers: auto       # per rank: DataLoader workers, or DALI threads; auto: the rank's cores less one, from 1 to 8
  batch_size: 16      # clips in a batch
  batch_seconds: null # fill each batch with this much padded audio, in place of batch_size
  buckets: null       # batch clips of like length, from this many buckets
  bucket_bins: null   # the buckets' longest durations, in place of buckets; entries: those of each entry of data.path
  bucket_sizes: null  # the batch size of each bucket, in place of batch_size and batch_seconds
  quadratic_seconds: null  # with batch_seconds, a clip of d seconds counts as d + d * d / this
  max_clips: null     # in a batch that batch_seconds fills
  min_seconds: null   # leave out shorter clips
  max_seconds: null   # leave out longer clips
  prefetch: 2         # batches queued per DataLoader worker, or by DALI in all
  shuffle: true       # files fully; shards in a shuffled order, and their clips in a buffer
  shuffle_clips: null # the size of a worker's shuffle buffer, on shards; null: 256, or half a row group
  pin_memory: true    # on a GPU
  uneven: pad         # when ranks' shares differ: pad, drop or exact
  collate:
    _target_: null    # your own function from a list of clips to a batch

measure:
  seconds: 30         # the time budget; a clear answer ends it sooner

profile:
  replay: true        # false: only watch, so that the script saves and runs to its end
  loader: null        # the training loader's number, as a report lists them; null: the one that backward passes follow

require:
  max_stall: null     # a share: run and profile exit 1 if training surely waits more, and 3 if it is too noisy to tell

compare:
  repeats: auto       # how often each setup runs afresh, each time for an eighth of measure.seconds; auto: 3 to 20, as time allows

tune:
  batch: true         # false: keep the batch size, and tune only the loader

pack:
  to: null            # the new folder for the shards
  shards: null        # null: a multiple of 8, of at most about 256 MB each
  format: keep        # or flac, wav, opus, or features: those of the pipeline
  rate_hz: null       # resample to this

device: auto          # auto, cpu or cuda
ranks: null           # start this many local ranks, without typing torchrun
timeout_seconds: 120  # how long one rank may keep the others waiting, or a worker do nothing, before the job ends
seed: 0               # for shuffling, sampling, random stages and the model
output_dir: null      # the report's folder, refused if it holds a result; null: a new folder under outputs/
