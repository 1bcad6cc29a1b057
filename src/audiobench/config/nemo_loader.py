"""A NeMo recipe's `train_ds`, classic or Lhotse, as our data and loader keys. The defaults are NeMo 3.0's."""

import math
from collections.abc import Collection, Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from audiobench.config.nemo_unmapped import refuse
from audiobench.config.recipe import Recipe, load_inputs
from audiobench.errors import InputError
from audiobench.result.recipe import NEMO_ALIASES, NEMO_DALI_THREADS, RecipeKey

LHOTSE_BUCKETS = 30
LHOTSE_BUFFER_CLIPS = 10_000
MOST_BUFFER_CLIPS = 2048
MAX_GROUP_DEPTH = 8
_INPUT_KEYS = {
    "nemo": "manifest_filepath",
    "nemo_tarred": "tarred_audio_filepaths",
    "lhotse": "cuts_path",
    "lhotse_shar": "shar_path",
}
_SOURCE_KEYS = (*_INPUT_KEYS.values(), "input_cfg", "is_tarred")
_MIXING = "entries are repeated to give these shares in an epoch, where NeMo draws each clip from an endless stream"

Source = tuple[str, str | None, float | None]  # a path, the manifest of its tars, and its weight


class Loading:
    def __init__(self, recipe: Recipe, section: str, given: dict[str, Any]) -> None:
        """`given` are the user's own overrides, which win."""
        self._recipe = recipe
        self._section = section
        self._given = given
        self.is_lhotse = bool(self._get("use_lhotse", bool, False))
        self.uses_dali = bool(self._get("use_dali", bool, False)) and not self.is_lhotse
        self.is_tarred = False
        self.deals_whole_tars: Literal["", "scatter", "replicate"] = ""
        self._has_manifests = True  # of NeMo's own kind

    def read(self) -> None:
        entries = self._data()
        for name, ours, kind, default in (
            ("num_workers", "loader.workers", NonNegativeInt, 0),
            ("pin_memory", "loader.pin_memory", bool, False),
            ("shuffle", "loader.shuffle", bool, False),
        ):
            if self._is_given(name, ours):
                continue
            if self.uses_dali and name == "num_workers":
                self._take(name, {ours: NEMO_DALI_THREADS}, "NeMo's DALI loader ignores it, and has so many threads")
            else:
                self._take(name, {ours: self._get(name, kind, default, ours) or default})
        for name, ours in (("min_duration", "loader.min_seconds"), ("max_duration", "loader.max_seconds")):
            if not self._is_given(name, ours) and 0 < (seconds := self._get(name, float, fills=ours) or 0) < math.inf:
                self._take(name, {ours: seconds})
        if self.is_lhotse:
            self._recipe.doubts.append("its Lhotse loader spends more on each clip, which tells where clips are short")
            self._lhotse_cuts()
            self._lhotse_batches()
        else:
            self._classic_batches(entries)
        if self.uses_dali:
            self._take("use_dali", {"backend": "dali"}, NEMO_ALIASES)

    def _data(self) -> int:
        """Map the data's keys, and return how many entries there are."""
        if "data.path" in self._given:
            self._recipe.say(self._keys(_SOURCE_KEYS), "mapped", "data.path takes their place")
            self.is_tarred = bool(self._get("is_tarred", bool, False))
            path = self._given["data.path"]
            return len(path) if isinstance(path, list) else 1
        names = [name for name in _SOURCE_KEYS if self._recipe.has(f"{self._section}.{name}")]
        sources = list(self._sources())
        if not sources:
            raise InputError(
                f"{self._recipe.path} names no data. Give {self._section}.manifest_filepath=..., or data.path=..."
            )
        paths, manifests, weights = (list(part) for part in zip(*sources, strict=True))
        if len({manifest is None for manifest in manifests}) > 1:
            raise InputError(f"{self._section} mixes NeMo's tars with other data. Time one kind, with data.path=...")
        if len({weight is None for weight in weights}) > 1:
            raise InputError(f"In {self._section}, some data has a weight and some has none. NeMo needs all or none.")
        settings: dict[str, Any] = {"data.path": paths}
        if manifests[0]:
            settings["data.manifest"] = manifests
            self.is_tarred = True
        if not self.is_lhotse and self._get("is_concat", bool, False) and len(paths) > 1:
            names += ["is_concat", "concat_sampling_technique", "concat_sampling_probabilities"]
            weights = self._concat_weights(len(paths))
        is_weighted = weights[0] is not None and len(weights) > 1 and not self._get("force_finite", bool, False)
        if is_weighted:
            settings |= {"data.weights": weights}
        self._take(names or ["manifest_filepath"], settings, _MIXING if is_weighted else "")
        return 1 if is_weighted else len(sources)

    def _concat_weights(self, entries: int) -> list[float]:
        technique = self._get("concat_sampling_technique", str, "temperature")
        if technique == "temperature":
            raise refuse(self._recipe, f"{self._section}.is_concat", "it weighs its manifests by a temperature")
        weights = self._get("concat_sampling_probabilities", list[PositiveFloat]) if technique == "random" else None
        return list(weights or [1.0] * entries)

    def _sources(self) -> Iterator[Source]:
        def get(name: str) -> Any:
            return self._get(name, Any, fills="data.path")

        if self.is_lhotse and (inputs := get("input_cfg")):
            yield from self._inputs(inputs, None, 0)
        elif self.is_lhotse and (own := get("shar_path") or get("cuts_path")):
            self.is_tarred = bool(get("shar_path"))
            self._has_manifests = False
            yield from _shar(own) if isinstance(own, dict) else _paired(own, None)
        else:
            needs_tars = not self.is_lhotse and self._get("is_tarred", bool, False)
            tars = get("tarred_audio_filepaths") if self.is_lhotse or needs_tars or self.uses_dali else None
            if needs_tars and not tars:
                raise InputError(
                    f"is_tarred is true, so fill {self._section}.tarred_audio_filepaths=..., or data.path=..."
                )
            manifests = self._given.get("data.manifest") or get("manifest_filepath")
            if needs_tars and not self._get("is_concat", bool, False):
                manifests = _as_buckets(manifests)
                tars = _as_buckets(tars)
            yield from _paired(manifests, tars)

    def _inputs(self, inputs: Any, weight: float | None, depth: int) -> Iterator[Source]:
        """A group's weight is shared among its members."""
        if isinstance(inputs, str):
            inputs = load_inputs(inputs)
        is_list = isinstance(inputs, list) and all(isinstance(entry, dict) for entry in inputs)
        if depth > MAX_GROUP_DEPTH or not is_list:
            raise InputError(
                f"{self._section}.input_cfg must be a list of inputs, at most {MAX_GROUP_DEPTH} groups deep."
            )
        shares = [_weight(entry.get("weight")) for entry in inputs]
        if not any(shares):  # NeMo then draws from each equally often
            shares = [1.0] * len(inputs)
        temperatures = self._get("reweight_temperature", NonNegativeFloat | list[NonNegativeFloat])
        if isinstance(temperatures, list):
            temperatures = next(iter(temperatures[depth:]), None)
        if temperatures is not None:
            shares = [share and share**temperatures for share in shares]
        for entry, share in zip(inputs, shares, strict=True):
            share = share and (weight or 1) * share / sum(filter(None, shares))
            if (kind := entry.get("type")) == "group":
                yield from self._inputs(entry.get("input_cfg"), share, depth + 1)
            elif kind in _INPUT_KEYS and (path := entry.get(_INPUT_KEYS[kind])):
                self.is_tarred |= kind == "lhotse_shar"
                self._has_manifests &= kind.startswith("nemo")
                own = _sources_of(entry, path)
                inner = [part or 1.0 for *_, part in own]
                for (path, manifest, _), part in zip(own, inner, strict=True):
                    yield path, manifest, share and share * part / sum(inner)
                if rest := [key for key in entry if key not in ("type", "weight", "tags", *_INPUT_KEYS.values())]:
                    self._recipe.keys.append(RecipeKey(f"input_cfg: {', '.join(rest)}", "left out", "of one input"))
            else:
                raise InputError(
                    f"{self._section}.input_cfg has an input of type {kind}. "
                    f"These are read, with their paths: {', '.join(_INPUT_KEYS)}."
                )

    def _classic_batches(self, entries: int) -> None:
        size = self._given.get("loader.batch_size") or self._get("batch_size", PositiveInt, fills="loader.batch_size")
        if not self._is_given("batch_size", "loader.batch_size") and size:
            self._take("batch_size", {"loader.batch_size": size})
        if not self.is_tarred:
            self._recipe.say(
                self._keys(["shuffle_n", "bucketing_batch_size", "bucketing_strategy"]),
                "mapped",
                "NeMo uses these only for tars",
            )
            return
        if not self.uses_dali:
            self.deals_whole_tars = self._get("tarred_shard_strategy", Literal["scatter", "replicate"]) or "scatter"
            self._recipe.settings["loader.shuffle_clips"] = 1
            how = "loader.shuffle_clips=1, since NeMo shuffles the names of tars, and reads each one's clips in order"
            self._recipe.say(self._keys(["shuffle_n"]), "mapped", how)
        if entries == 1:
            self._recipe.say(
                self._keys(["bucketing_batch_size", "bucketing_strategy"]), "mapped", "there is one bucket"
            )
            return
        if repeats := self._get("bucketing_weights", list[PositiveInt]):
            self._take("bucketing_weights", {"data.repeats": repeats})
        sizes = self._get("bucketing_batch_size", PositiveInt | list[PositiveInt])
        if isinstance(sizes, int):
            buckets_in_all = sum(repeats) if repeats else entries  # NeMo counts a repeated one each time
            sizes = [sizes * (buckets_in_all - at) for at in range(entries)]
        is_own = self._given.keys() & {"loader.batch_size", "loader.batch_seconds"}
        if not self._is_given("bucketing_strategy", "loader.buckets"):
            buckets: dict[str, Any] = {"loader.bucket_bins": "entries"}
            if sizes and not is_own:
                buckets["loader.bucket_sizes"] = sizes
            how = (
                "a clip's bucket goes by its duration, and buckets take turns by the shard, where NeMo reads each whole"
            )
            self._take(["bucketing_batch_size", "bucketing_strategy"], buckets, how)

    def _lhotse_cuts(self) -> None:
        field = self._get("text_field", str, "text")
        if field and field != "text" and self._has_manifests and not self._is_given("text_field", "data.text_column"):
            self._take("text_field", {"data.text_column": field})
        if seconds := self._get("truncate_duration", PositiveFloat):
            how = "a clip is cut from one random start, in every epoch"
            self._take(["truncate_duration", "truncate_offset_type"], {"data.truncate_seconds": seconds}, how)
        if seconds := self._get("cut_into_windows_duration", PositiveFloat):
            if self._get("cut_into_windows_hop", PositiveFloat) not in (None, seconds):
                raise refuse(self._recipe, f"{self._section}.cut_into_windows_hop", "its windows overlap or leave gaps")
            self._take("cut_into_windows_duration", {"data.window_seconds": seconds}, "windows have no transcript")

    def _lhotse_batches(self) -> None:
        bins = self._get("bucket_duration_bins", list[PositiveFloat] | list[tuple[PositiveFloat, PositiveFloat]])
        sizes = self._get("bucket_batch_size", list[PositiveInt]) if bins else None
        if self._given.keys() & {"loader.batch_size", "loader.batch_seconds"}:
            self._recipe.say(
                self._keys(["batch_size", "batch_duration", "bucket_batch_size"]),
                "mapped",
                "the command line's batch takes their place",
            )
            sizes = None
        elif not sizes:
            size = self._get("batch_size", PositiveInt, fills="loader.batch_size")
            if seconds := self._get("batch_duration", PositiveFloat, fills="loader.batch_seconds"):
                self._take("batch_duration", {"loader.batch_seconds": seconds})
            if size:
                self._take("batch_size", {"loader.max_clips" if seconds else "loader.batch_size": size})
            if not (size or seconds):
                raise InputError(
                    f"{self._recipe.path} gives no batch. "
                    f"Fill {self._section}.batch_duration=..., or loader.batch_size=..."
                )
        if quadratic := self._get("quadratic_duration", PositiveFloat):
            self._take("quadratic_duration", {"loader.quadratic_seconds": quadratic})
        if not self._is_given("num_buckets", "loader.buckets"):
            self._lhotse_buckets(bins, sizes)
        buffers = ["shuffle_buffer_size", "bucket_buffer_size"]
        clips = max(self._get(name, NonNegativeInt, LHOTSE_BUFFER_CLIPS) or 1 for name in buffers)
        if self.is_tarred:
            how = (
                f"a worker holds at most {MOST_BUFFER_CLIPS:,} clips, and not {clips:,}"
                if clips > MOST_BUFFER_CLIPS
                else ""
            )
            self._take(buffers, {"loader.shuffle_clips": min(clips, MOST_BUFFER_CLIPS)}, how)
        else:
            self._take(buffers, {}, "files are shuffled and bucketed over a whole epoch")

    def _lhotse_buckets(self, bins: list[Any] | None, sizes: list[int] | None) -> None:
        names = ["use_bucketing", "num_buckets", "bucket_duration_bins"]
        settings = self._recipe.settings
        count = self._get("num_buckets", PositiveInt, LHOTSE_BUCKETS) or LHOTSE_BUCKETS
        if bins:
            durations = bins
            how = ""
            if isinstance(bins[0], tuple):
                durations = [seconds for seconds, _ in bins]
                how = "buckets go by duration alone, and not by the count of tokens"
            if sizes and len(sizes) != len(bins):
                raise InputError(f"{self._section}.bucket_batch_size has {len(sizes)} entries, for {len(bins)} bins.")
            by_duration = dict(zip(durations, sizes or durations, strict=True))
            own: dict[str, Any] = {"loader.bucket_bins": list(by_duration)}
            if sizes:  # NeMo leaves out what is longer than the last bin
                longest = min(durations[-1], settings.get("loader.max_seconds", math.inf))
                own |= {"loader.bucket_sizes": list(by_duration.values()), "loader.max_seconds": longest}
            sizing_names = ["bucket_batch_size", "batch_size", "batch_duration"] if sizes else []
            self._take([*names, *sizing_names], own, how)
        elif self._get("use_bucketing", bool, False) and count > 1:
            low, high = (
                self._given.get(key, settings.get(key)) for key in ("loader.min_seconds", "loader.max_seconds")
            )
            if high:  # NeMo then spaces the bins evenly
                even = [round((low or 0) + (high - (low or 0)) * at / count, 6) for at in range(1, count)]
                self._take(names, {"loader.bucket_bins": even})
            else:
                self._take(names, {"loader.buckets": count}, "buckets have equally many batches")

    def _is_given(self, name: str, ours: str) -> bool:
        if ours in self._given:
            self._recipe.say(f"{self._section}.{name}", "mapped", f"the command line's {ours} takes its place")
        return ours in self._given

    def _keys(self, names: Collection[str]) -> list[str]:
        return [f"{self._section}.{name}" for name in names]

    def _get(self, name: str, kind: Any, default: Any = None, fills: str = "") -> Any:
        return self._recipe.get(f"{self._section}.{name}", kind, default, fills)

    def _take(self, names: str | list[str], settings: dict[str, Any], but: str = "") -> None:
        self._recipe.take(self._keys([names] if isinstance(names, str) else names), settings, but)


def _sources_of(entry: dict[str, Any], path: Any) -> list[Source]:
    """List an input's paths. Those with no weights are one source, since NeMo weighs them by their sizes."""
    if isinstance(path, dict):
        return list(_shar(path))
    own = list(_paired(entry.get("manifest_filepath"), path) if entry["type"] == "nemo_tarred" else _paired(path, None))
    paths, manifests, weights = zip(*own, strict=True)
    return own if any(weights) else [(",".join(paths), ",".join(filter(None, manifests)) or None, None)]


def _shar(fields: dict[str, Any]) -> Iterator[Source]:
    if not (fields.get("cuts") and fields.get("recording")):
        raise InputError("In the recipe, a shar_path that maps fields to files needs both cuts and recording.")
    yield from _paired(_as_buckets(fields["cuts"]), _as_buckets(fields["recording"]))


def _as_buckets(paths: Any) -> Any:
    """Take a flat list for one bucket, as NeMo's classic loader does. Only a list of lists makes several."""
    is_flat = isinstance(paths, list) and all(isinstance(path, str) for path in paths)
    return [paths] if is_flat else paths


def _paired(manifests: Any, tars: Any) -> Iterator[Source]:
    """Either may be a path, paths with commas between, or a list of them; a manifest's entry may have a weight."""
    if tars is None:
        yield from ((path, None, weight) for path, weight in _entries(manifests))
        return
    lists = _entries(manifests)
    shards = _entries(tars)
    if not lists:
        raise InputError("The recipe's tars have no manifest_filepath. Fill it, or give data.manifest=...")
    if len(lists) != len(shards):
        raise InputError(
            f"The recipe has {len(lists)} manifests for {len(shards)} sets of tars. NeMo needs one for each."
        )
    yield from ((path, manifest, weight) for (manifest, weight), (path, _) in zip(lists, shards, strict=True))


def _entries(value: Any) -> list[tuple[str, float | None]]:
    entries = []
    listed = value if isinstance(value, list) else [value]
    if value:
        for entry in listed:
            parts = entry if isinstance(entry, list) else [entry]
            names = [part for part in parts if isinstance(part, str)]
            if not names or len(parts) - len(names) > 1:
                raise InputError(f"In the recipe, {entry!r:.80} is not a path, or a path with a weight.")
            entries.append((",".join(names), _weight(next((part for part in parts if part not in names), None))))
    return entries


def _weight(value: Any) -> float | None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise InputError(f"In the recipe, a weight must be a number above zero, and is {value!r:.80}.")
    return value and float(value)
