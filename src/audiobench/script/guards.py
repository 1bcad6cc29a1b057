"""What a script may do in mid-training that no journal can undo: sending files away, and starting other programs."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from audiobench.script.files.commands import ProgramCall
from audiobench.timing.frames import library_path

# Libraries whose own commands are compilers and questions about the machine.
_TRUSTED_CALLERS = re.compile(r"(torch|triton|numba|matplotlib|ctypes|multiprocessing)/|(platform|uuid)\.py")
_STARTERS = re.compile(r"(subprocess|os)\.py|<frozen os>|asyncio/")
_CHANGING_OPERATIONS = re.compile(r"(Put|Delete|Copy)Objects?|UploadPart|CreateMultipartUpload")
_REQUEST = re.compile(rb"(?P<method>PUT|POST|DELETE) \S+ HTTP/1")
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)


class Guarded(NamedTuple):
    """A library's function, and a test of whether a call to it does the thing in question."""

    module: str
    name: str
    applies: Callable[..., object] = lambda *arguments, **keywords: True


def _is_not_pickling(*arguments: Any, **keywords: Any) -> bool:
    """Pickling a tensor, as ranks do to trade one, hands its storage to `torch.save`."""
    return not (arguments and type(arguments[0]).__name__.endswith("Storage"))


def _changes_a_bucket(client: Any, operation: str, *arguments: Any, **keywords: Any) -> object:
    return _CHANGING_OPERATIONS.fullmatch(operation)


def _writes_remotely(files: Any, path: Any = None, mode: str = "rb", *arguments: Any, **keywords: Any) -> bool:
    return "r" not in mode and _is_remote(files)


def _is_remote(files: Any, *arguments: Any, **keywords: Any) -> bool:
    protocols = [files.protocol] if isinstance(files.protocol, str) else files.protocol
    return {"file", "local", "memory"}.isdisjoint(protocols)


# Their time is not training's.
SAVERS = (
    Guarded("torch.serialization", "save", _is_not_pickling),
    Guarded("torch.distributed.checkpoint.state_dict_saver", "save"),
    Guarded("safetensors", "serialize_file"),
    Guarded("safetensors", "serialize"),
    Guarded("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    Guarded("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
    Guarded("transformers.trainer", "Trainer._save_checkpoint"),
    Guarded("accelerate.accelerator", "Accelerator.save_state"),
)
UPLOADERS = (
    Guarded("huggingface_hub.hf_api", "HfApi.create_commit"),
    Guarded("huggingface_hub.hf_api", "HfApi.upload_folder"),
    Guarded("huggingface_hub.hf_api", "HfApi.upload_large_folder"),
    Guarded("wandb.sdk.wandb_run", "Run.save"),
    Guarded("wandb.sdk.wandb_run", "Run.log_artifact"),
    Guarded("wandb.sdk.wandb_run", "Run.log_model"),
    Guarded("mlflow.tracking.client", "MlflowClient.log_artifact"),
    Guarded("mlflow.tracking.client", "MlflowClient.log_artifacts"),
    Guarded("botocore.client", "BaseClient._make_api_call", _changes_a_bucket),
    Guarded("aiobotocore.client", "AioBaseClient._make_api_call", _changes_a_bucket),
    Guarded("google.cloud.storage.blob", "Blob._do_upload"),
    Guarded("fsspec.spec", "AbstractFileSystem.open", _writes_remotely),
    Guarded("fsspec.spec", "AbstractFileSystem.put", _is_remote),
    Guarded("fsspec.spec", "AbstractFileSystem.rm", _is_remote),
    Guarded("fsspec.asyn", "AsyncFileSystem._put"),
    Guarded("fsspec.asyn", "AsyncFileSystem._rm"),
)


def is_upload(sent: object, saved_bytes: int) -> bool:
    """Tell from the start of an HTTP request whether it may carry weights of `saved_bytes`, or replace some.

    A logger's requests are small, and are POSTs.
    """
    if not (isinstance(sent, bytes) and (request := _REQUEST.match(sent))):
        return False
    length = _LENGTH.search(sent)
    return request["method"] != b"POST" or length is None or int(length[1]) >= saved_bytes


def saved_bytes(target: Any) -> int | None:
    """Find the size of what has just been saved to a path or a buffer."""
    try:
        return Path(target).stat().st_size if isinstance(target, str | os.PathLike) else int(target.tell())
    except (OSError, AttributeError, ValueError):
        return None


def may_change_files(calls: Sequence[ProgramCall]) -> bool:
    """Tell whether a command that this thread is starting could change files."""
    if all(call.is_harmless or (call.program == "mkdir" and not call.outputs) for call in calls):
        return False
    frame = sys._getframe()
    while frame.f_back and _only_starts(frame.f_code.co_filename):
        frame = frame.f_back
    return not _TRUSTED_CALLERS.match(library_path(frame.f_code.co_filename))


def _only_starts(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parent) or bool(_STARTERS.match(library_path(file)))
