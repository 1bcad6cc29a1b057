"""Patches each library as the script imports it."""

import atexit
import random
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce, wraps
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from wrapt import register_post_import_hook

from audiobench.distributed.launcher import find_place
from audiobench.script.contender import Contender
from audiobench.script.exchange import END_SIGNAL, Exchange
from audiobench.script.files.journal import Journal
from audiobench.script.files.native import WRITERS, connect_keeping
from audiobench.script.guards import SAVERS, UPLOADERS, Guarded
from audiobench.script.profiler import Profiler
from audiobench.script.safety import Safety
from audiobench.script.sites import SiteFinder

# The `__iter__` of each. Accelerate's, Lightning's and Lhotse's loaders come down to the first two.
LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
    "webdataset.pipeline": "DataPipeline",
    "nvidia.dali.plugin.base_iterator": "_DaliBaseIterator",
}


def install(folder: str) -> None:
    """Put the hooks into this process, before the script's first line."""
    exchange = Exchange(Path(folder))
    options = exchange.options()
    journal = Journal(Path(options.journal)) if options.journal else None
    profiler = (Contender if options.takes_turns else Profiler)(exchange, options, journal)
    if options.seed is not None:
        _seed(options.seed + find_place().rank)
    if journal:
        _keep_files(Safety(profiler, journal, exchange))
        signal.signal(END_SIGNAL, lambda number, frame: profiler.on_end_signal())
    _follow_training(profiler)
    _find_sites(profiler.site_finder)
    _note_failures(profiler)
    atexit.register(profiler.on_exit)


def _seed(seed: int) -> None:
    """Scripts that set no seed then draw alike, so that their batches can be compared."""
    random.seed(seed)
    register_post_import_hook(lambda module: module.seed(seed), "numpy.random")
    register_post_import_hook(lambda module: module.manual_seed(seed), "torch")


def _find_sites(finder: SiteFinder) -> None:
    _wrap("torch.utils.data.dataloader", "DataLoader.__init__", finder.build_loader)
    _wrap("torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader.__init__", finder.build_loader)
    _wrap("transformers.training_args", "TrainingArguments.__post_init__", finder.build_trainer_arguments)
    _wrap("argparse", "ArgumentParser.parse_known_args", finder.parse_flags)


def _keep_files(safety: Safety) -> None:
    sys.addaudithook(safety.on_audit)
    for writer in WRITERS:
        _wrap(writer.module, writer.name, partial(safety.write, writer))
    for uploader in UPLOADERS:
        _wrap(uploader.module, uploader.name, partial(safety.upload, uploader))
    _wrap("subprocess", "Popen.__init__", safety.start_process)
    _wrap("sqlite3.dbapi2", "connect", partial(connect_keeping, safety.keeper))


def _follow_training(profiler: Profiler) -> None:
    outermost = threading.Lock()

    def backward(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        # Gradient checkpointing calls it again from within, and on a GPU from another thread.
        if not outermost.acquire(blocking=False):
            return original(*arguments, **keywords)
        try:
            with profiler.backward(arguments[0] if arguments else keywords.get("tensors")):
                return original(*arguments, **keywords)
        finally:
            outermost.release()

    def save(saver: Guarded, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if not saver.applies(*arguments, **keywords):
            return original(*arguments, **keywords)
        with profiler.saving():
            return original(*arguments, **keywords)

    def dispatch(original: Callable[..., Any], /, *arguments: Any) -> Any:
        profiler.on_dispatch()
        return original(*arguments)

    def begin_capture(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        profiler.on_capture(is_capturing=True)
        return original(*arguments, **keywords)

    def end_capture(original: Callable[..., Any], /, *arguments: Any) -> Any:
        try:
            return original(*arguments)
        finally:
            profiler.on_capture(is_capturing=False)

    def count_updates(module: ModuleType) -> None:
        module.register_optimizer_step_post_hook(profiler.on_update)

    for module, name in LOADERS.items():
        _wrap(module, f"{name}.__iter__", profiler.iterate)
    for saver in SAVERS:
        _wrap(saver.module, saver.name, partial(save, saver))
    _wrap("torch.autograd", "backward", backward)
    _wrap("torch.cuda.graphs", "CUDAGraph.capture_begin", begin_capture)
    _wrap("torch.cuda.graphs", "CUDAGraph.capture_end", end_capture)
    _wrap("accelerate.data_loader", "DataLoaderDispatcher.__iter__", dispatch)
    register_post_import_hook(count_updates, "torch.optim.optimizer")
    register_post_import_hook(lambda _: profiler.prepare_sampling(), "torch.utils.data.dataloader")


def _wrap(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` stand for a function of the module, once it is imported."""
    register_post_import_hook(partial(_patch, path, wrapper), module)


def _patch(path: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    *owners, name = path.split(".")
    owner = reduce(lambda owner, name: getattr(owner, name, None), owners, module)  # type: ignore[arg-type,return-value]
    if (original := getattr(owner, name, None)) is None:  # this version has no such function
        return

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    with suppress(TypeError):  # it is a native class that takes no change
        setattr(owner, name, patched)


def _note_failures(profiler: Profiler) -> None:
    previous = sys.excepthook

    def noted(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        profiler.on_failure(error)
        previous(kind, error, traceback)

    sys.excepthook = noted
