"""No secret reaches a report."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench.cli.main import main
from audiobench.masking import masked
from tests.support.helpers import QUICK
from tests.support.profiling import profile


@pytest.mark.parametrize(
    "text",
    [
        "train.py --hf_token s3cr3t --lr 1",
        "train.py --api-key=s3cr3t",
        "train.py -password 's3cr3t and more'",
        "train.py 'db.password=with s3cr3t'",
        "train.py +logger.wandb.api_key=s3cr3t",
        "AWS_SECRET_ACCESS_KEY=s3cr3t python train.py",
        "Command '['login', '--token', 's3cr3t']' returned 1",
        'login(token="s3cr3t")',
        "{'Authorization': 'Basic s3cr3t'}",
        "header Bearer s3cr3ts3cr3t refused",
        "cannot open https://me:s3cr3t@host/a.tar?X-Amz-Signature=s3cr3t",
        "Max retries exceeded with url: /a.tar?X-Amz-Credential=s3cr3t&X-Amz-Signature=s3cr3t (Caused by",
        shlex.join(["train.py", "--secret", "it's-s3cr3t", "--db_pwd", "s3cr3t"]),
        f"wandb.login(key='{'s3cr3t' * 6}')",
        "password: s3cr3t",
        "curl -u me:s3cr3t host",
        "/a.tar?sv=2020&sig=s3cr3t",
        "invalid: hf_" + "s3cr3t" * 6,
    ],
)
def test_a_secret_is_masked_once_and_for_all(text):
    assert "s3cr3t" not in masked(text)
    assert masked(masked(text)) == masked(text)


@pytest.mark.parametrize(
    "text",
    [
        "--tokens data/tokens.txt --tokenizer bpe max_tokens=4000 --pad_token <pad> --monitor_key loss",
        "--use_auth_token true --push_token --lr 1 highpass=80",
        "token = vocabulary[index]",
        "Unknown token: 'foo'",
        "--second-pass decode model(x, start_token=self.sos, first_pass=cache)",
    ],
)
def test_other_words_stay(text):
    assert masked(text) == text


@given(st.text("abc123/+=_.-@#' ", min_size=4).map("a{}1".format))
def test_an_arguments_secret_is_masked_wherever_it_appears(secret):
    command = shlex.join(["train.py", "--hf_token", secret])
    assert masked({"said": [f"it refused {secret}!"]}, command) == {"said": ["it refused ***!"]}


def test_the_environments_secrets_are_known(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    assert masked("0123456789 is wrong") == "*** is wrong"


def everything_saved():
    return b"".join(file.read_bytes() for file in Path("out").iterdir())


def test_a_scripts_arguments_and_traceback(jobs):
    Path("train.py").write_text(
        "import sys\nraise OSError(f'https://me:hunter2@host/a?sig=abc123 refused {sys.argv[2]}')"
    )
    result, _ = profile(jobs, "train.py --hf_token s3cr3t", status=1)
    assert result.command.endswith("--hf_token ***")
    assert "OSError: https://host/a refused ***" in result.tracebacks[0]
    assert not any(secret in everything_saved() for secret in (b"s3cr3t", b"hunter2", b"abc123"))


@pytest.mark.slow
def test_an_override_of_any_command(files, capsys):
    Path("own.py").write_text("import torch\ndef stage(token):\n    return torch.nn.Identity()\n")
    words = ["+pipeline.own._target_=own.stage", "+pipeline.own.token=s3cr3t", f"data.path={files}", "output_dir=out"]
    assert main([*QUICK, "pipeline=waveform", *words]) == 0, capsys.readouterr().err
    assert b"s3cr3t" not in everything_saved()
