"""Parquet and Arrow, as the datasets library writes them."""

import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.backends.job import Batching
from audiobench.cli.main import main
from audiobench.corpus.discover import discover
from audiobench.corpus.formats.base import Wanted
from audiobench.loader.batching import steps_of
from audiobench.loader.loader import Loader
from tests.support.codecs import by_libsndfile, heard, left_out, put, tones
from tests.support.helpers import QUICK, assert_same_features, wav_bytes

CLIPS = 30
TEXTS = [f"clip {number}" for number in range(CLIPS)]


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """The same clips as files, as on the Hub, as `save_to_disk` leaves them, and in the library's cache."""
    datasets, root = pytest.importorskip("datasets"), tmp_path_factory.mktemp("sets")
    rows = []
    for number, text in enumerate(TEXTS):
        rows.append({"bytes": wav_bytes(0.2 + number / 100, number), "path": f"{number:02d}.wav"})
        put(root / f"files/{number:02d}.wav", rows[-1]["bytes"])
        put(root / f"files/{number:02d}.txt", text)
    table = pa.table({"speech": rows, "transcription": TEXTS, "speaker": range(CLIPS)})
    whole = datasets.Dataset(table).cast_column("speech", datasets.Audio(decode=False))
    (root / "hub/data").mkdir(parents=True)
    for part in range(2):
        whole.shard(2, part).to_parquet(root / f"hub/data/train-{part:05d}-of-00002.parquet", batch_size=4)
    put(root / "hub/README.md", "A set.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "ARROW_RECORD_BATCH_SIZE_FOR_AUDIO_DATASETS", 4)
        datasets.DatasetDict(train=whole).save_to_disk(root / "saved", num_shards={"train": 2})
    files = list(map(str, sorted(root.glob("hub/data/*"))))
    cached = datasets.Dataset.from_parquet(files, cache_dir=str(root / "cache"))
    for one in (cached, datasets.load_from_disk(root / "saved")["train"]):  # each leaves a cache-*.arrow beside itself
        one.map(lambda said: {"upper": said.upper()}, input_columns="transcription")
    return root


def epoch(path, *words, **place):
    with audiobench.build_loader(f"data.path={path}", "device=cpu", "loader.batch_size=3", *words, **place) as loader:
        return [
            (name, text, features[:, :length].numpy())
            for batch in loader
            for name, text, features, length in zip(batch.ids, batch.texts, batch.features, batch.lengths, strict=True)
        ]


def write(path, rows=4, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".parquet"):
        pq.write_table(pa.table(columns), path, row_group_size=rows, use_dictionary=False)
    else:
        pyarrow.feather.write_feather(pa.table(columns), path, chunksize=rows)
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hub", "saved", "cache"])
def test_every_backend_gives_the_ids_texts_and_features_of_the_files(written, any_backend, kind):
    files = {text: features for _, text, features in epoch(written / "files", "loader.workers=0")}
    ids = dict(zip(TEXTS, (clip.id for clip in discover(str(written / kind)).clips), strict=True))
    came = epoch(written / kind, *f"backend={any_backend}".split(), "loader.workers=1")
    assert sorted((text, name) for name, text, _ in came) == sorted(ids.items())
    for _, text, features in came:
        assert_same_features(features, files[text])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hub", "saved"])
def test_each_clip_comes_once_over_three_ranks_and_two_workers(written, kind):
    came = [epoch(written / kind, "loader.workers=2", rank=rank, world_size=3) for rank in range(3)]
    assert sorted(text for own in came for _, text, _ in own) == sorted(TEXTS)


@pytest.fixture(scope="session")
def planning(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("plans") / "a.parquet", 10, audio=[b"x"] * 240)
    return audiobench.build_loader(f"data.path={path}", "device=cpu", "loader.workers=2").backend


@given(ranks=st.integers(1, 6), size=st.integers(1, 9), uneven=st.sampled_from(["pad", "drop"]), seed=st.integers(0, 9))
@pytest.mark.slow
def test_ranks_keep_in_step_and_no_row_group_has_two_readers(planning, ranks, size, uneven, seed):
    object.__setattr__(planning.job, "batching", Batching(size, True, mixed_clips=5))
    plans = [Loader(planning, rank, ranks, uneven, seed).plan_epoch() for rank in range(ranks)]
    assert len(set(map(steps_of, plans))) == 1
    workers = [plan for own in plans for plan in own]
    came = Counter(clip.id for plan in workers for batch in plan.batches for clip in plan.clips_of(batch))
    assert (len(came), max(came.values())) == (240, 1)
    if ranks != 5 or size > 3:  # five ranks get uneven shares, which small batches would take too much halving to even
        assert sum(len(plan.clips.shard_numbers()) for plan in workers) == 24


class Counting(LocalFileSystem):
    """A driver for a scheme of its own, over local files."""

    protocol, read_bytes = "counted", 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("counted://"))

    def cat_file(self, path, start=None, end=None):
        Counting.read_bytes += len(data := super().cat_file(path, start, end))
        return data


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_opening_reads_only_footers_and_an_epoch_reads_each_byte_once(tmp_path, name):
    fsspec.register_implementation("counted", Counting, clobber=True)
    clips = [wav_bytes(2, seed) for seed in range(CLIPS)]
    size = Path(write(f"set/{name}", audio=clips, text=[f"{text} {'x' * 9000}" for text in TEXTS])).stat().st_size
    Counting.read_bytes = 0
    words = [f"data.path=counted://{tmp_path}/set", "device=cpu", "loader.workers=2", "backend.pool=thread"]
    with audiobench.build_loader(*words, "pipeline=waveform") as loader:
        assert Counting.read_bytes < 70_000  # pyarrow asks for the last 64 KiB
        assert sum(len(batch.ids) for batch in loader) == CLIPS
    assert Counting.read_bytes < size + 3 * 70_000  # both threads may ask for the footer before either has it


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_rows_may_name_files_all_or_some(kind):
    near, far = put("set/a.wav", wav_bytes(0.1)), str(Path(put("b.wav", wav_bytes(0.2))).absolute())
    for audio, layout in (
        (["a.wav", far], "local"),
        (pa.array([{"path": "a.wav"}, {"path": far}], pa.struct({"bytes": pa.binary(), "path": pa.string()})), "local"),
        ([{"bytes": Path(near).read_bytes(), "path": None}, {"bytes": None, "path": far}], kind),
    ):
        write(f"set/t.{kind}", audio=audio, text=pa.array(["x", "y"]).dictionary_encode(), other=[1, 2])
        assert [(seconds, text) for seconds, _, text in heard("set")] == [(0.1, "x"), (0.2, "y")]
        assert discover("set").layout == layout


def test_columns_are_found_or_chosen():
    path = write("t.parquet", clean=[wav_bytes(0.1)], noisy=[wav_bytes(0.2)], said=["x"], sentence=["y"])
    with pytest.raises(InputError, match=r"clean and noisy may each be the audio"):
        discover(path)
    assert heard(path, Wanted(audio_column="noisy"))[0][::2] == (0.2, "y")
    assert heard(path, Wanted(audio_column="clean", text_column="said"))[0][::2] == (0.1, "x")
    with pytest.raises(InputError, match=r"data\.text_column=none.*Found: clean, noisy, said"):
        discover(path, Wanted(audio_column="clean", text_column="none"))


def test_bounds_cut_the_audio_unless_it_is_already_cut():
    columns = {"begin_time": [1.0, 2.0], "end_time": [2.0, 3.0], "text": ["x", "y"]}
    assert heard(write("long.parquet", audio=[by_libsndfile("WAV")] * 2, **columns)) == [(1, 500, "x"), (1, 700, "y")]
    cut = [by_libsndfile("WAV", samples=tones(1))] * 2
    assert heard(write("cut.parquet", audio=cut, **columns)) == [(1, 300, "x"), (1, 300, "y")]


def test_a_column_of_durations_is_read_when_they_are_needed():
    path = write("t.parquet", audio=[wav_bytes(0.5)], duration=[0.5])
    assert [discover(path, Wanted(durations=needed)).clips[0].seconds for needed in (False, True)] == [0, 0.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: write("t.parquet", text=["x"]), r"no column of audio.*Found: text"),
        (lambda: write("t.parquet", audio=[{"array": [0.1], "path": "a"}]), "decoded samples"),
        (lambda: put("t.parquet", "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: put("t.parquet", Path(write("w.parquet", audio=[b"x"])).read_bytes()[:-9]), "not a whole Parquet"),
        (lambda: put("t.arrow", Path(write("w.arrow", audio=[wav_bytes()])).read_bytes()[:2000]), "cut short"),
        (lambda: put("t.arrow", ""), "not a whole Arrow"),
        (lambda: [write(f"t.{kind}", audio=[b"x"]) for kind in ("arrow", "parquet")] and ".", "may hold the same"),
        (lambda: [write(f"snapshots/{one * 40}/t.parquet", audio=[b"x"]) for one in "ab"] and ".", "two revisions"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        discover(make())


@pytest.mark.slow
def test_what_is_missing_or_passed_over_in_a_set_is_said(written):
    assert left_out(discover(str(written / "saved"))) == left_out(discover(str(written / "cache"))) == {"other file": 1}
    for kind in ("hub", "saved"):
        next(Path(shutil.copytree(written / kind, kind)).glob("*/*-00001-of-*")).unlink()
    write("hub/data/test-00000-of-00001.parquet", audio=[b"x"])
    notes = " ".join(discover("hub").reading.notes)
    assert "Only 1 of the 2 files of train" in notes
    assert "test and train are read together" in notes
    with pytest.raises(InputError, match=r"state\.json lists data-00001-of-00002\.arrow"):
        discover("saved")


@pytest.mark.parametrize("columns", [{"file": ["a.wav"], "wer": [0.1]}, {"embedding": [b"x"]}, {"audio": [[0.1]]}])
def test_a_table_about_a_folders_audio_does_not_take_its_place(columns):
    for name in "ab":
        put(f"{name}.wav", wav_bytes())
    write("stats.parquet", **columns)
    assert [clip.id for clip in discover(".").clips] == ["a.wav", "b.wav"]


def test_ids_tell_splits_apart_and_no_option_or_stray_file_changes_the_clips():
    for split in ("train", "test"):
        write(f"{split}/a.arrow", audio=[wav_bytes(1.9)], duration=[1], text=[b"x"])
    write("train/cache-1.arrow", indices=[0])
    write("train/empty.arrow", audio=pa.array([], pa.null()))
    assert [clip.id for clip in discover(["train", "test"]).clips] == ["train/a.arrow#0", "test/a.arrow#0"]
    assert [heard("train/*", Wanted(durations=needed))[0][::2] for needed in (False, True)] == [(1.9, "x")] * 2


@pytest.mark.slow
def test_a_bad_row_is_named_or_skipped(backend):
    flac = by_libsndfile("FLAC")
    holed = flac[:9000] + bytes(9000) + flac[18_000:]  # its header does not show it
    path = write("t.parquet", audio=[wav_bytes(), None, holed, wav_bytes()], text=list("abcd"))
    with pytest.raises(InputError, match=r"row [12] of .*t\.parquet"):
        epoch(path, *f"backend={backend}".split(), "loader.workers=1")
    came = epoch(path, *f"backend={backend}".split(), "loader.workers=1", "data.on_error=skip")
    assert sorted(text for _, text, _ in came) == ["a", "d"]


@pytest.mark.slow
def test_run_check_and_pack(written, backend):
    words = [*QUICK, *f"backend={backend}".split(), f"data.path={written / 'hub'}"]
    assert main([*words, "output_dir=run"]) == main(["check", *words, "output_dir=check"]) == 0
    assert audiobench.load_result("check").contents.transcripts == CLIPS
    assert "30 clips, wav" in Path("run/report.md").read_text()
    assert main(["pack", f"data.path={written / 'saved'}", "pack.to=packed"]) == 0
    assert sorted(heard("packed")) == sorted(heard(written / "files"))


@pytest.mark.slow
def test_compare_sets_it_beside_files_and_shards(written):
    words = ["compare", *QUICK, "backend=torch_fast", f"data.path={written / 'hub'}", "compare.repeats=2"]
    assert main([*words, "output_dir=out"]) == 0
    rows = audiobench.load_result("out").rows
    assert [(row.setup.corpus.layout, row.baseline) for row in rows] == [("parquet", 0), ("local", 0), ("tarred", 0)]
    assert np.isfinite([row.preprocessing.value for row in rows[1:]]).all()


def test_a_side_table_with_an_unnamed_column_is_left_out():
    write("set/a.parquet", audio=[wav_bytes(0.1)])
    write("set/speakers.parquet", **{"": [0], "speaker": ["x"]})
    assert len(discover("set").clips) == 1
