"""Sampled stacks, summed up by the line of the user's code that they pass through."""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from audiobench.result.hotspots import Call, Category, Hotspot
from audiobench.timing.audio_calls import AudioCalls
from audiobench.timing.frames import category_of, is_own, library_path
from audiobench.timing.sampler import Frame, Samples, Spent, Stack

MOST_HOTSPOTS = 50
MOST_CALLS = 8
MOST_CALLERS = 3
LEAST_SHARE = 0.002  # of all the time: less is a stray sample
MOSTLY = 0.5
MAX_SOURCE_CHARACTERS = 200
_CLASS = re.compile(r"([A-Z]\w*)\.")
_MACHINERY = re.compile(r"torch/|audiobench/|threading|concurrent|multiprocessing|contextlib|<")
_INLINE = re.compile(r"(\.<locals>)?\.?<(listcomp|dictcomp|setcomp|genexpr)>")


@dataclass(frozen=True)
class _Share:
    """What one stack adds to a line."""

    call: str
    category: Category
    spent: Spent
    callers: tuple[str, ...]

    @property
    def ms(self) -> float:
        return self.spent.python + self.spent.native + self.spent.waiting


def hotspots_from(weighted: Iterable[tuple[Samples, float]], idle: Samples | None = None) -> list[Hotspot]:
    """List the costliest first. A weight turns totals into a batch's. Of the `idle` samples, only own waits count."""
    lines: dict[Frame, list[_Share]] = defaultdict(list)
    audio = AudioCalls()
    for samples, weight in weighted:
        if samples.audio.summary():
            audio += samples.audio
        for stack, spent in samples.spent.items():
            if stack:
                line, call, category = _blame(stack)
                kept = spent._replace(waiting=0.0) if samples is idle and not is_own(line.file) else spent
                lines[line].append(_Share(call, category, Spent(*(ms * weight for ms in kept)), _callers(stack)))
    found = sorted(_with_loops_joined(lines), key=lambda hotspot: -hotspot.ms_per_batch)
    least_ms = LEAST_SHARE * sum(hotspot.ms_per_batch for hotspot in found)
    return [_with_audio(hotspot, audio) for hotspot in found[:MOST_HOTSPOTS] if hotspot.ms_per_batch > least_ms]


def _with_audio(hotspot: Hotspot, audio: AudioCalls) -> Hotspot:
    if hotspot.category not in ("decoding", "resampling"):
        return hotspot
    return replace(hotspot, audio=audio.summary((hotspot.file, hotspot.line) if hotspot.is_own else None))


def _callers(stack: Stack) -> tuple[str, ...]:
    """List the outermost classes of libraries on a stack. They are the ones that the user chose."""
    frames = (frame for frame in reversed(stack) if not _MACHINERY.match(library_path(frame.file)))
    names = (_CLASS.match(frame.function) for frame in frames if not is_own(frame.file))
    return tuple(dict.fromkeys(name[1] for name in names if name))[:MOST_CALLERS]


def _blame(stack: Stack) -> tuple[Frame, str, Category]:
    """Find the innermost line of the user's, the library's function that it called, and the kind of work."""
    depth = next((depth for depth, frame in enumerate(stack) if is_own(frame.file)), None)
    kinds = [
        category_of(("" if is_own(frame.file) else f"{library_path(frame.file)} ") + frame.function) for frame in stack
    ]
    if depth is None:
        category = _first_known(kinds)
        frame = stack[0] if category == "other" else stack[len(kinds) - 1 - kinds[::-1].index(category)]
        return frame._replace(line=0), "", category
    line = stack[depth]
    # A comprehension is part of the function that holds it.
    name = next(filter(None, (_INLINE.sub("", frame.function) for frame in stack[depth:])), line.function)
    called = " ".join(re.findall(r"[\w.]+\(", _source(line)))
    category = _first_known([*kinds[:depth], category_of(called), *kinds[depth:]])
    beneath = [frame.function for frame in reversed(stack[:depth]) if not _only_forwards(frame)]
    return line._replace(function=name), next(iter(beneath), ""), category


def _first_known(kinds: list[Category]) -> Category:
    return next((kind for kind in kinds if kind != "other"), "other")


def _only_forwards(frame: Frame) -> bool:
    """Tell whether it is a decorator's wrapper, or the machinery of torch's `Module`."""
    return "<locals>" in frame.function or frame.function.endswith("_call_impl")


def _source(line: Frame) -> str:
    return linecache.getline(line.file, line.line).strip()[:MAX_SOURCE_CHARACTERS]


def _with_loops_joined(lines: dict[Frame, list[_Share]]) -> Iterator[Hotspot]:
    """Python lets a sampler in only at calls and at a loop's end, so the lines of a Python loop are not told apart."""
    groups: dict[object, list[Frame]] = defaultdict(list)
    loops = {file: _loops_in(file) for file in {line.file for line in lines if is_own(line.file)}}
    for line, shares in lines.items():
        around = [loop for loop in loops.get(line.file, ()) if loop[0] <= line.line <= loop[1]]
        is_python = sum(share.spent.python for share in shares if not share.call) > MOSTLY * sum(
            share.ms for share in shares
        )
        groups[(line.file, line.function, max(around)) if around and is_python else line].append(line)
    for group in groups.values():
        group.sort(key=lambda line: -sum(share.ms for share in lines[line]))
        numbers = sorted(line.line for line in group)
        loop = (numbers[0], numbers[-1]) if len(numbers) > 1 else None
        if hotspot := _hotspot(group[0], [share for line in group for share in lines[line]], loop):
            yield hotspot


def _loops_in(file: str) -> list[tuple[int, int]]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):  # it has been edited since it was imported
        return []
    return [(node.lineno, node.end_lineno or node.lineno) for node in nodes if isinstance(node, ast.For | ast.While)]


def _hotspot(line: Frame, shares: list[_Share], loop: tuple[int, int] | None) -> Hotspot | None:
    if not (total_ms := sum(share.ms for share in shares)):
        return None
    calls = defaultdict[tuple[str, Category], float](float)
    categories = defaultdict[Category, float](float)
    callers = defaultdict[tuple[str, ...], float](float)
    for share in shares:
        callers[share.callers] += share.ms
        calls[share.call, share.category] += share.ms
        categories[share.category] += share.ms
    costliest = sorted(calls.items(), key=lambda call: -call[1])[:MOST_CALLS]
    python_ms = sum(share.spent.python for share in shares if not share.call) if is_own(line.file) else 0.0
    return Hotspot(
        function=line.function,
        file=line.file if is_own(line.file) else library_path(line.file),
        line=line.line,
        category=max(categories, key=categories.__getitem__),
        ms_per_batch=round(total_ms, 4),
        waiting_share=round(sum(share.spent.waiting for share in shares) / total_ms, 4),
        queued_ms=round(sum(share.spent.queued for share in shares), 4),
        python_share=round(python_ms / total_ms, 4),
        is_own=is_own(line.file),
        source=_source(line),
        loop=loop,
        calls=[Call(name, category, round(ms, 4)) for (name, category), ms in costliest if ms],
        callers=list(max(callers, key=callers.__getitem__)),
    )
