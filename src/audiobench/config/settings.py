"""The config, typed and checked. configs/ holds the defaults and says what each key means."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf

from audiobench.config.target import Target
from audiobench.errors import redact
from audiobench.result.recipe import RecipeReading
from audiobench.schema import SHARE, Section, parse

# Every number has a range, well above real use. scripts/keys.py writes them into docs/keys.md.
Count = Annotated[int, Field(ge=1, le=10**6, strict=True)]  # strict, or `true` would pass for 1
LargeCount = Annotated[int, Field(ge=1, le=10**9, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Amount = Annotated[float, Field(gt=0, le=10**6)]
LargeAmount = Annotated[float, Field(gt=0, le=10**12)]
Uneven = Literal["pad", "drop", "exact"]


def _join_buckets(value: object) -> object:
    """NeMo gives a bucketed set as a list of lists. An inner one becomes one entry, with commas between its paths."""
    if not isinstance(value, list):
        return value
    return list(map(_joined, value))


def _joined(entry: object) -> object:
    return ",".join(map(str, entry)) if isinstance(entry, list) else entry


Paths = Annotated[str | Annotated[list[str], Field(min_length=1)], BeforeValidator(_join_buckets)]


class BackendSettings(Section):
    name: str
    target: InstanceOf[Target] | None = None
    pool: Literal["process", "thread"] = "process"
    features: Literal["host", "device"] = "host"
    decoder: Literal["soundfile", "torchcodec"] = "soundfile"
    reader: Literal["auto", "native", "external"] = "auto"
    dont_use_mmap: bool = True

    @property
    def label(self) -> str:
        """What follows `backend=` in the overrides that choose it."""
        return f"{self.name} backend.features=device" if self.features == "device" else self.name


class DataSettings(Section):
    layout: Literal["auto", "local", "tarred", "parquet", "arrow"]
    path: Paths | None
    manifest: Paths | None = None
    audio_column: str | None = None
    text_column: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    ignore_columns: list[str] = Field(default_factory=list)
    weights: list[LargeAmount] | None = None
    repeats: list[Annotated[int, Field(ge=1, le=1000, strict=True)]] | None = None
    window_seconds: Annotated[float, Field(ge=0.1, le=10_800)] | None = None
    truncate_seconds: Annotated[float, Field(ge=0.1, le=10_800)] | None = None
    store: Literal["auto", "wav", "flac", "opus", "features"] = "auto"
    on_error: Literal["fail", "skip"]
    cache: Literal["auto", "warm", "cold"]
    cache_dir: str | None
    sample_clips: LargeCount
    sample_shards: LargeCount | Literal["auto"]

    @property
    def shown_path(self) -> str | None:
        if self.path is None:
            return None
        return redact(self.path if isinstance(self.path, str) else ", ".join(self.path))


class LoaderSettings(Section):
    workers: Annotated[Natural, Field(le=1024)] | Literal["auto"]
    batch_size: Count
    batch_seconds: Amount | None
    buckets: Annotated[Natural, Field(le=10_000)] | None
    bucket_bins: Annotated[list[Amount], Field(min_length=1, max_length=10_000)] | Literal["entries"] | None = None
    bucket_sizes: Annotated[list[Count], Field(min_length=1)] | None = None
    quadratic_seconds: Amount | None = None
    max_clips: Count | None = None
    shuffle_clips: LargeCount | None = None
    pin_memory: bool = True
    min_seconds: Annotated[float, Field(ge=0, le=10**12)] | None
    max_seconds: LargeAmount | None
    prefetch: Annotated[int, Field(ge=1, le=1024, strict=True)]
    shuffle: bool
    uneven: Uneven
    collate: InstanceOf[Target] | None = None


class ModelSettings(Section):
    name: Literal["auto", "conformer_tiny", "conformer_large", "emulated", "custom"]
    target: InstanceOf[Target] | None = None
    step_ms: float = Field(default=0, ge=0, le=10**6)
    ms_per_audio_second: float = Field(default=0, ge=0, le=10**6)
    host_share: float = Field(default=0, ge=0, le=1)


class MeasureSettings(Section):
    seconds: Amount


class ProfileSettings(Section):
    replay: bool
    loader: Count | None


class RequireSettings(Section):
    max_stall: Annotated[float, Field(ge=0, lt=1), SHARE] | None = None


class CompareSettings(Section):
    repeats: Annotated[int, Field(ge=2, le=10_000, strict=True)] | Literal["auto"]


class TuneSettings(Section):
    batch: bool


class PackSettings(Section):
    to: str | None
    shards: Count | None
    format: Literal["keep", "flac", "wav", "opus", "features"]
    rate_hz: Annotated[int, Field(ge=1000, le=384_000, strict=True)] | None


class Settings(Section):
    backend: BackendSettings
    data: DataSettings
    pipeline: dict[str, Any]  # each stage checks its own keys
    loader: LoaderSettings
    model: ModelSettings
    measure: MeasureSettings
    profile: ProfileSettings
    require: RequireSettings = RequireSettings()
    compare: CompareSettings
    tune: TuneSettings
    pack: PackSettings
    device: Literal["auto", "cpu", "cuda"]
    ranks: Annotated[int, Field(ge=1, le=65_536, strict=True)] | None
    timeout_seconds: float = Field(ge=3, le=10**6)
    seed: Annotated[Natural, Field(lt=2**31)]
    output_dir: str | None
    recipe: str | None = None
    recipe_reading: RecipeReading | None = None  # which `compose` adds

    def changed(self, changes: Mapping[str, object]) -> "Settings":
        """Give a copy with these values, which are taken on trust, at keys such as `loader.workers`.

        Hydra takes far longer.
        """
        settings = self
        for key, value in changes.items():
            group, _, name = key.rpartition(".")
            update = {group: getattr(settings, group).model_copy(update={name: value})} if group else {name: value}
            settings = settings.model_copy(update=update)
        return settings


def settings_from(config: dict[str, Any]) -> Settings:
    model, loader, backend = (parse(dict[str, Any], config.get(key), key) for key in ("model", "loader", "backend"))
    if "_target_" in backend:
        own = {"name": backend.pop("name", "custom"), "pool": backend.pop("pool", "process")}
        backend = own | {"target": Target.of("backend", backend)}
    if "_target_" in model and model.get("name") in ("conformer_tiny", "conformer_large", "emulated"):
        # A model that was chosen overrides a file's own.
        model = {key: value for key, value in model.items() if key in ModelSettings.model_fields}
    elif "_target_" in model or model.get("name") == "custom":
        arguments = {key: value for key, value in model.items() if key != "name" or value not in ("auto", "custom")}
        model = {"name": "custom", "target": Target.of("model", arguments)}
    collate = parse(dict[str, Any], loader.get("collate") or {}, "loader.collate")
    loader["collate"] = Target.of("loader.collate", collate) if collate.get("_target_") else None
    return parse(Settings, config | {"backend": backend, "model": model, "loader": loader})
