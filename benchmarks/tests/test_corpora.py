import pytest
import soundfile

from audiobench.corpus.packing import builtin
from benchmarks.corpora import encoded


@pytest.mark.slow
def test_a_benchmark_corpus_is_made_from_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(builtin, "CLIPS", 2)
    assert [soundfile.info(file).samplerate for file in encoded("48 kHz WAV").iterdir()] == [48_000] * 2
