# Time loose audio files, converting a sample if data.path holds shards.
layout: local
