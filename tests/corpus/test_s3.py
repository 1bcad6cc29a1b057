"""A real S3 server on loopback, and DALI's readers on storage that is not a local disk."""

import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.corpus.discover import discover
from audiobench.corpus.packing.sample import convert_sample
from audiobench.corpus.storage import remote
from tests.support.helpers import QUICK, features_by_id, wait_for, wav_bytes, write_manifest

VARIABLES = {
    "ACCESS_KEY_ID": "x",
    "SECRET_ACCESS_KEY": "x",
    "EC2_METADATA_DISABLED": "true",
    "DEFAULT_REGION": "us-east-1",
}


@pytest.fixture(scope="session")
def bucket(files, shards):
    """One server for the process, since DALI reads its endpoint once."""
    boto3 = pytest.importorskip("boto3")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch, subprocess.Popen(command, stderr=subprocess.DEVNULL) as moto:
        try:
            for name, value in (VARIABLES | {"ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
                patch.setenv(f"AWS_{name}", value)
            patch.setenv("no_proxy", "127.0.0.1")
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            (client := boto3.client("s3")).create_bucket(Bucket="speech")

            def put(key, data):
                client.put_object(Bucket="speech", Key=key, Body=data)

            for prefix, folder in (("files", files), ("shards", shards)):
                for file in folder.iterdir():
                    put(f"{prefix}/{file.name}", file.read_bytes())
            yield SimpleNamespace(put=put, delete=lambda key: client.delete_object(Bucket="speech", Key=key))
        finally:
            moto.kill()


def dali_loader(path, *words):
    pytest.importorskip("nvidia.dali")
    return audiobench.build_loader("backend=dali", f"data.path={path}", "device=cpu", *words)


@pytest.mark.parametrize(("prefix", "native"), [("files", "readers.file"), ("shards", "readers.webdataset")])
@pytest.mark.slow
def test_s3_is_measured_and_gives_the_local_clips(bucket, backend, prefix, native, request):
    assert main([*QUICK, f"backend={backend}", f"data.path=s3://speech/{prefix}", "output_dir=out"]) == 0
    result = audiobench.load_result("out")
    assert (result.setup.corpus.clips, result.setup.reader == native) == (11, backend == "dali")
    remote, local = (
        features_by_id(backend, path) for path in (f"s3://speech/{prefix}", request.getfixturevalue(prefix))
    )
    assert remote.keys() == local.keys()
    assert all((remote[name] == local[name]).all() for name in local)


@pytest.mark.slow
def test_a_pattern_and_a_missing_object(bucket):
    assert len(features_by_id("torch", "s3://speech/shards/*.tar")) == 11
    with pytest.raises(InputError, match="gone"):
        discover("s3://speech/gone.tar")


def test_a_folder_is_one_flat_listing_which_is_whole_or_fails(bucket, monkeypatch):
    from s3fs import S3FileSystem

    for name in ("a/1", "b/c/2", "b/c/3", "d/4"):
        bucket.put(f"deep/{name}.wav", wav_bytes())
    listing, asked, failures = S3FileSystem._iterdir, [], [remote.ATTEMPTS - 1]

    async def failing(system, *place, **options):
        asked.append(options.get("delimiter"))
        async for entry in listing(system, *place, **options):
            if entry["name"].endswith("3.wav") and failures[0]:
                failures[0] -= 1
                raise TimeoutError
            yield entry

    monkeypatch.setattr(S3FileSystem, "_iterdir", failing)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    assert (len(discover("s3://speech/deep").clips), set(asked)) == (4, {""})
    failures[0] = remote.ATTEMPTS
    with pytest.raises(InputError, match="in 4 attempts"):
        discover("s3://speech/deep")


@pytest.mark.parametrize("layout", ["parquet", "arrow"])
@pytest.mark.slow
def test_row_groups_on_s3(bucket, backend, files, layout):
    (file,) = convert_sample(discover(str(files)), layout, 99, 0, None).iterdir()
    bucket.put(f"{layout}/{file.name}", file.read_bytes())
    remote, local = (features_by_id(backend, path) for path in (f"s3://speech/{layout}", file))
    assert (remote.keys(), len(local)) == (local.keys(), 11)
    assert all((remote[name] == local[name]).all() for name in local)


@pytest.mark.slow
def test_a_key_that_dali_would_cut_short_is_fed_to_it(bucket):
    for key, seconds in (("a.wav", 0.1), ("b.wav", 0.2), ("b.wav#2.wav", 0.3)):
        bucket.put(f"odd/{key}", wav_bytes(seconds))
    with dali_loader("s3://speech/odd") as loader:
        assert sorted(seconds for batch in loader for seconds in batch.seconds) == [0.1, 0.2, 0.3]
    with pytest.raises(InputError, match="an S3 key that holds"):
        dali_loader("s3://speech/odd", "backend.reader=native")


def test_segments_on_s3_are_fed_and_the_report_says_so(bucket, tmp_path):
    manifest = write_manifest(tmp_path / "m.json", [{"audio_filepath": "s3://speech/files/clip00.wav", "offset": 0.1}])
    backend = dali_loader(manifest).backend
    assert (backend.reader, "audiobench's feeder" in backend.notes[1]) == ("external_source", True)


def test_dali_is_not_sent_to_an_endpoint_that_it_was_not_told_of(bucket, monkeypatch):
    bucket.put("elsewhere/a.wav", wav_bytes())
    monkeypatch.setattr("audiobench.corpus.storage.remote.s3_endpoint", lambda url: "http://127.0.0.1:1")
    assert "AWS_ENDPOINT_URL" in dali_loader("s3://speech/elsewhere").backend.notes[1]


def test_an_object_that_goes_missing_under_dalis_reader_is_named(bucket):
    for name in "abc":
        bucket.put(f"going/{name}.wav", wav_bytes())
    with dali_loader("s3://speech/going", "backend.reader=native") as loader:
        bucket.delete("going/b.wav")
        with pytest.raises(InputError, match=r"going/b\.wav"):
            list(loader)


@pytest.mark.parametrize("maps", [True, False])
def test_dali_maps_files_only_if_it_is_told_to(corpus, maps):
    with dali_loader(corpus, *["backend.dont_use_mmap=false"] * maps, "loader.batch_size=2") as loader:
        before = Path("/proc/self/maps").read_text().count(str(corpus))
        next(epoch := iter(loader))
        assert (Path("/proc/self/maps").read_text().count(str(corpus)) > before) == maps
        del epoch
