"""Patches each library as the script imports it."""

import atexit
import sys
import threading
from collections.abc import Callable
from functools import partial, reduce, wraps
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from wrapt import register_post_import_hook

from audiobench.script.exchange import Exchange
from audiobench.script.guards import SAVERS, is_saving
from audiobench.script.profiler import Profiler

# The `__iter__` of each. Accelerate's, Lightning's and Lhotse's loaders come down to the first two.
LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
    "webdataset.pipeline": "DataPipeline",
    "nvidia.dali.plugin.base_iterator": "_DaliBaseIterator",
}


def install(folder: str) -> None:
    exchange = Exchange(Path(folder))
    profiler = Profiler(exchange, options := exchange.options())
    outermost = threading.Lock()

    def backward(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        # Gradient checkpointing calls it again from within, and on a GPU from another thread.
        if not outermost.acquire(blocking=False):
            return original(*arguments, **keywords)
        try:
            profiler.on_backward(arguments[0] if arguments else keywords.get("tensors"))
            return original(*arguments, **keywords)
        finally:
            outermost.release()

    def save(name: str, remedy: str, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if is_saving(arguments):
            profiler.on_save(f"call {name}", remedy)
        return original(*arguments, **keywords)

    def dispatch(original: Callable[..., Any], /, *arguments: Any) -> Any:
        profiler.on_dispatch()
        return original(*arguments)

    def count_updates(module: ModuleType) -> None:
        module.register_optimizer_step_post_hook(profiler.on_update)

    for module, name in LOADERS.items():
        register_post_import_hook(partial(_patch, f"{name}.__iter__", profiler.iterate), module)
    register_post_import_hook(partial(_patch, "backward", backward), "torch.autograd")
    register_post_import_hook(partial(_patch, "DataLoaderDispatcher.__iter__", dispatch), "accelerate.data_loader")
    register_post_import_hook(count_updates, "torch.optim.optimizer")
    register_post_import_hook(lambda _: profiler.prepare_sampling(), "torch.utils.data.dataloader")
    for saver in SAVERS if options.replay else ():
        guarded = partial(save, saver.shown_as, saver.remedy)
        register_post_import_hook(partial(_patch, saver.name, guarded), saver.module)
    _note_failures(profiler)
    atexit.register(profiler.on_exit)


def _patch(path: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    """Have `wrapper(original, ...)` stand for a function of the module, if this version has it."""
    *owners, name = path.split(".")
    owner = reduce(lambda owner, name: getattr(owner, name, None), owners, module)  # type: ignore[arg-type,return-value]
    if (original := getattr(owner, name, None)) is None:
        return

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, patched)


def _note_failures(profiler: Profiler) -> None:
    previous = sys.excepthook

    def noted(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        profiler.on_failure(error)
        previous(kind, error, traceback)

    sys.excepthook = noted
