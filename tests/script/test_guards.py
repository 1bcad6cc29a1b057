"""What ends a script in mid-training."""

import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench.script.files.commands import calls_in
from audiobench.script.guards import is_upload, may_change_files


def changes_files(command):
    return may_change_files(calls_in(["/bin/sh", "-c", command] if isinstance(command, str) else command, Path.cwd()))


@pytest.mark.parametrize(
    "command",
    [
        "rm -f out/G_*.pth",
        "nvidia-smi > gpu.txt",
        "echo $(rm a)",
        "echo `rm a`",
        "ls\nrm a",
        "git commit -am x",
        "echo 'never closed",
        ["aws", "s3", "sync", "out", "s3://bucket"],
        ["ffmpeg", "-i", "a.wav", "a.mp3"],
        ["bash", "rotate.sh"],
        [sys.executable, "-I", "save.py"],
        f"PYTHONPATH=. {sys.executable} save.py",
    ],
)
def test_a_command_that_could_change_files(command):
    assert changes_files(command)


@pytest.mark.parametrize(
    "command",
    [
        "nvidia-smi --query-gpu=name --format=csv 2>/dev/null | head -1",
        "git rev-parse HEAD 2>&1",
        ["ffmpeg", "-i", "a.m4a", "-f", "f32le", "-"],
        [sys.executable, "evaluate.py"],
    ],
)
def test_a_command_that_only_reads_or_keeps_its_own_files(command):
    assert not changes_files(command)


@given(st.text("rm cp>|&;$()`'\"*\\\n-a2", max_size=20))
def test_no_line_is_too_odd_to_read(line):
    for call in calls_in(["sh", "-c", line], Path.cwd()):
        assert all(path.is_absolute() for path, _ in call.changes())


@pytest.mark.parametrize(
    ("sent", "uploads"),
    [
        (b"PUT /last.pt HTTP/1.1\r\nContent-Length: 10\r\n\r\n", True),
        (b"POST /upload HTTP/1.1\r\nContent-Length: 5000\r\n\r\n", True),
        (b"POST /upload HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", True),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 80\r\n\r\n", False),
        (b"GET /shard.tar HTTP/1.1\r\n\r\n", False),
    ],
)
def test_a_request_that_may_carry_weights(sent, uploads):
    assert is_upload(sent, saved_bytes=4000) == uploads
