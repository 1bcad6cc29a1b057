"""python scripts/install.py [--light]: install audiobench into this Python, beside its torch and DALI.

It adds what is missing: DALI with its cuFFT, the torchaudio that matches torch, or a torch that the GPU's driver runs.
With --light it adds only what profile, tune and compare on scripts, measure, diff and report need, and changes no
package that is installed.
With --pins EARLIER_PINS it installs nothing, and prints the tested versions for this host's GPU.
"""

import os
import re
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

if sys.version_info < (3, 10) or sys.platform != "linux":
    sys.exit(f"audiobench needs Linux and Python 3.10 or later. This is Python {sys.version[:4]} on {sys.platform}.")

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from audiobench.host.drivers import BUILDS, LEAST_DRIVER, TorchBuild, find_cards, fitting_build  # noqa: E402

DISTRIBUTION = "audiobench-harness"
LAST_TORCHAUDIO = (2, 11)  # it serves every later torch; an earlier one serves only the torch of its own version
LIGHT = (
    "annotated-types",
    "hydra-core",
    "matplotlib",
    "numpy",
    "nvidia-ml-py",
    "platformdirs",
    "psutil",
    "pydantic",
    "pyyaml",
    "rich",
    "threadpoolctl",
    "wrapt",
    "xxhash",
)


def host_build(earlier_pins: str = "") -> TorchBuild:
    """The one for this host's cards, or the one that AUDIOBENCH_TORCH names."""
    if wanted := os.environ.get("AUDIOBENCH_TORCH"):
        by_version = {build.torch: build for build in BUILDS}
        if wanted not in by_version:
            sys.exit(f"AUDIOBENCH_TORCH={wanted} is not a tested build. Choose from: {', '.join(by_version)}.")
        return by_version[wanted]
    if not find_cards():  # a login node keeps the torch that a GPU host chose
        return next((build for build in BUILDS if build.requirements[0] in earlier_pins.split()), BUILDS[0])
    if build := fitting_build(find_cards()):
        return build
    print(f"No tested torch runs on this GPU's driver: it takes {LEAST_DRIVER[12]} or later.", file=sys.stderr)
    return BUILDS[0]


def pins(build: TorchBuild) -> list[str]:
    """An older torch brings a cuFFT of its own choice, and has no tested torchcodec."""
    lines = (ROOT / "scripts/constraints.txt").read_text().splitlines()
    if build == BUILDS[0]:
        return lines
    return [line for line in lines if not line.startswith(("torch", "nvidia-cufft"))] + build.requirements


def dependencies() -> list[str]:
    """Read them from pyproject.toml, for which Python 3.10 has no parser."""
    listed = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    return re.findall(r'^ +"(.*?)",', listed, re.MULTILINE)


def name_of(requirement: str) -> str:
    return re.split(r"[<>=;]", requirement)[0]


def numbers_of(version: str) -> tuple[int, ...]:
    """Give the major, minor and patch numbers."""
    return (*map(int, re.findall(r"\d+", version)), 0, 0)[:3]


def installed_versions() -> dict[str, str]:
    """Of two copies of a package, the one that comes first on the path counts."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if name and name != DISTRIBUTION:
            versions.setdefault(name, distribution.version)
    return versions


def unmet(requirements: list[str], installed: dict[str, str]) -> list[str]:
    """Describe each installed package whose version the `requirements` rule out."""
    found = []
    for requirement in requirements:
        if version := installed.get(name_of(requirement)):
            is_old = any(numbers_of(version) < numbers_of(least) for least in re.findall(r">=([\d.]+)", requirement))
            is_new = any(numbers_of(version) >= numbers_of(end) for end in re.findall(r"<([\d.]+)", requirement))
            if is_old or is_new:
                found.append(f"{name_of(requirement)} {version} is installed, and audiobench needs {requirement}.")
    return found


def missing(requirements: list[str], installed: dict[str, str]) -> list[str]:
    """Those of audiobench's `requirements` that leave the `installed` torch and DALI alone."""
    dalis = [name for name in installed if name.startswith("nvidia-dali")]
    left_out = ["torch"]
    if dalis:
        left_out.append("nvidia-dali")
    if any("cuda12" not in name for name in dalis):  # a CUDA 13 torch has that one's
        left_out.append("nvidia-cufft")
    wanted = [requirement for requirement in requirements if not requirement.startswith(tuple(left_out))]
    if "torch" not in installed:
        return wanted + host_build().requirements
    if "torchaudio" in installed:
        return wanted
    torch = numbers_of(installed["torch"])
    if torch >= LAST_TORCHAUDIO:
        return [*wanted, "torchaudio>=2.11"]
    return [*wanted, "torchaudio=={}.{}.{}".format(*torch)]


def check_environment(kept: dict[str, str]) -> None:
    """Refuse now what pip would refuse after its downloads, or could do only by changing a package that is `kept`."""
    if not find_spec("pip"):
        sys.exit(f"{sys.executable} has no pip. Run it with -m ensurepip first.")
    packages = sysconfig.get_path("purelib")
    if sys.prefix != sys.base_prefix and not os.access(packages, os.W_OK):
        sys.exit(f"{packages} cannot be written to. Nothing was installed.")
    if conflicts := unmet(dependencies(), kept):
        sys.exit("\n".join([*conflicts, "Nothing was installed. Change that package yourself, and run this again."]))


def pip_install(*words: str) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", "install", *words], check=False).returncode:
        sys.exit(status)


def install_beside(kept: dict[str, str], wanted: list[str]) -> None:
    """Install what is `wanted` and then audiobench, with no change to the packages that are `kept`."""
    with NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(f"{name}==={version}\n" for name, version in kept.items())
        constraints.flush()
        pip_install("--no-warn-conflicts", "--constraint", constraints.name, *wanted)
    pip_install("--no-deps", "--force-reinstall", str(ROOT))
    print(f"pip knows audiobench as {DISTRIBUTION}. Next, run: audiobench profile <your script>")


def install_light() -> None:
    installed = installed_versions()
    check_environment({name: version for name, version in installed.items() if name in (*LIGHT, "torch")})
    install_beside(installed, [requirement for requirement in dependencies() if name_of(requirement) in LIGHT])
    if "torch" not in installed:
        print("This Python has no torch, so only diff and report will run in it.", file=sys.stderr)


def install_all() -> None:
    kept = {
        name: version
        for name, version in installed_versions().items()
        if name in ("torch", "torchaudio") or name.startswith("nvidia-dali")
    }
    check_environment(kept)
    wanted = missing(dependencies(), kept)
    if "torch" in kept and wanted[-1].startswith("torchaudio"):
        pip_install("--no-deps", wanted.pop())  # or it would ask for the release that a container's torch is not
    install_beside(kept, wanted)
    if subprocess.run([sys.executable, "-c", "import torchaudio"], check=False, capture_output=True).returncode:
        sys.exit("torchaudio does not load beside this torch. Install it from where torch came, or build it for that.")


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--pins":
        earlier = Path(sys.argv[2])
        print("\n".join(pins(host_build(earlier.read_text() if earlier.exists() else ""))))
    elif sys.argv[1:] == ["--light"]:
        install_light()
    elif sys.argv[1:]:
        sys.exit(__doc__)
    else:
        install_all()
