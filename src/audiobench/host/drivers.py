"""Which build of torch an NVIDIA card and its driver can run. The installer uses this before anything is installed."""

import subprocess
from dataclasses import dataclass
from functools import cache

QUERY_SECONDS = 30  # on a host without persistence mode, nvidia-smi first wakes every card
LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version


@dataclass(frozen=True)
class Card:
    name: str
    driver: int  # its major version
    capability: tuple[int, int] | None  # None: the driver is too old to say


@dataclass(frozen=True)
class TorchBuild:
    """As `pip install torch==<version>` gives it on x86-64 Linux."""

    torch: str
    torchaudio: str
    cuda: int
    least_capability: tuple[int, int]

    @property
    def requirements(self) -> list[str]:
        return [f"torch=={self.torch}", f"torchaudio=={self.torchaudio}"]


# The newest for each kind of card. The first is that of scripts/constraints.txt.
BUILDS = (
    TorchBuild("2.14.1", "2.11.1", 13, (7, 5)),
    TorchBuild("2.10.0", "2.10.0", 12, (7, 0)),
    TorchBuild("2.7.1", "2.7.1", 12, (5, 0)),
)


@cache
def find_cards() -> tuple[Card, ...]:
    """This host's NVIDIA cards, whatever CUDA_VISIBLE_DEVICES hides. Asking does not start CUDA in this process."""
    for fields in ("driver_version,name,compute_cap", "driver_version,name"):
        try:
            command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
            answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=QUERY_SECONDS)
            return tuple(_card(*line.split(", ")) for line in answer.stdout.splitlines())
        except (OSError, subprocess.SubprocessError, TypeError, ValueError):
            continue
    return ()


def fitting_build(cards: tuple[Card, ...]) -> TorchBuild | None:
    """Name the newest build that runs on all of `cards`; None if the driver is too old for any."""

    def fits(build: TorchBuild, card: Card) -> bool:
        return card.driver >= LEAST_DRIVER[build.cuda] and (card.capability or (0, 0)) >= build.least_capability

    return next((build for build in BUILDS if all(fits(build, card) for card in cards)), None)


def _card(driver: str, name: str, capability: str = "") -> Card:
    major, dot, minor = capability.partition(".")
    return Card(name, int(driver.partition(".")[0]), (int(major), int(minor)) if dot else None)
