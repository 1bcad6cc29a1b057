"""`audiobench.compare`: loaders of the user's own, in turns under one step."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from audiobench.distributed.group import RankGroup, current_group
from audiobench.errors import InputError
from audiobench.experiments.measure import check_arguments
from audiobench.host.environment import environment
from audiobench.loader.feed import Describe, Feed, feed_of, require_iterable
from audiobench.report.results import CompareResult, conclude_comparison
from audiobench.result.rows import Row
from audiobench.result.timings import Timings
from audiobench.timing.clock import Clock, clock_for
from audiobench.timing.race import AIMED_RACE_ROUNDS, LEAST_RACE_ROUNDS, race
from audiobench.timing.turns import BRIEF_SHARE, TurnTaker

Feeds = Mapping[str, Callable[[], Feed]]  # each gives a feed whose workers have yet to start


def compare_own(
    loaders: Mapping[str, Iterable[Any]],
    step: Callable[[Any], object],
    seconds: float,
    device: object,
    to_device: Callable[[Any], Any] | None,
    describe: Describe | None,
) -> CompareResult:
    if not (isinstance(loaders, Mapping) and len(loaders) >= 2 and all(isinstance(name, str) for name in loaders)):
        raise InputError('compare takes two loaders or more, by name: compare({"a": loader_a, "b": loader_b}, step).')
    check_arguments(step, seconds)
    for loader in loaders.values():
        require_iterable(loader)
    are_built_in = all(hasattr(loader, "timing_feed") for loader in loaders.values())

    def feed(loader: Iterable[Any]) -> Feed:
        own = feed_of(loader).told(None, None, to_device, describe)
        return own if are_built_in else _weighed(own, describe)

    feeds = {name: partial(feed, loader) for name, loader in loaders.items()}
    with current_group() as group:
        repeats = time_rounds(feeds, step, seconds, partial(clock_for, device), group)
        rows = [Row([name], "measured", repeats=timings) for name, timings in repeats.items()]
        return conclude_comparison(rows, len(rows[0].repeats), group.gather(environment())[0])


def _weighed(feed: Feed, describe: Describe | None) -> Feed:
    """Give the feed, counting the audio of every batch if it can be described; and otherwise of none, as all must."""

    def weigh(batch: Any) -> tuple[float, float]:
        assert describe
        seconds = list(map(float, describe(batch)[1]))
        return sum(seconds), len(seconds) * max(seconds, default=0.0)

    return replace(feed, weigh=weigh if describe else None)


def time_rounds(
    feeds: Feeds, step: Callable[[Any], object], seconds: float, find_clock: Callable[[], Clock], group: RankGroup
) -> dict[str, list[Timings]]:
    """Race the feeds in rounds, and give each one's timings for each round."""
    clock = find_clock()
    start_ms = clock.now_ms()
    repeats: dict[str, list[Timings]] = {name: [] for name in feeds}
    turn_seconds = seconds * BRIEF_SHARE / len(feeds)
    rounds = 0

    def has_time(until_share: float) -> bool:
        return group.gather(clock.now_ms() - start_ms < 1e3 * seconds * until_share)[0]

    while rounds < LEAST_RACE_ROUNDS or has_time(rounds / (rounds + 1)):
        with ExitStack() as stack:
            takers = {}
            for name, feed in feeds.items():
                takers[name] = stack.enter_context(closing(TurnTaker(feed(), step, turn_seconds, find_clock, group)))
                takers[name].prepare(repeats[name][-1] if rounds else None)
            for _ in race(list(takers.values()), starts_backwards=rounds % 2 == 1):
                if not has_time((rounds + 1) / AIMED_RACE_ROUNDS):
                    break
            for name, taker in takers.items():
                try:
                    repeats[name].append(taker.finish())
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
        rounds += 1
    return repeats
