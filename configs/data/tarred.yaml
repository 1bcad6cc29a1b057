# Time webdataset shards, converting a sample if data.path holds loose files.
layout: tarred
