import gc
import os
import signal
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.helpers import write_audio
from tests.support.jobs import Jobs
from tests.support.startup.blank_plots import save_blank

os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# Tests share two cores, where an idle thread pool that spins takes a fifth of their time.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


def pytest_configure(config):
    """Defaults follow the machine. So but for `-m gpu`, tests see the same one everywhere: two cores and no GPU."""
    if config.option.markexpr == "gpu":  # on a host where audiobench may not be installed
        paths = [os.environ.get("PYTHONPATH"), str(config.rootpath / "src")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return
    # A suite that is started in the background inherits these as ignored, and would hand that on to its jobs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        max_examples=60,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def pytest_ignore_collect(collection_path, config):
    """Other tests import packages that a GPU host need not have."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "pytest.mark.gpu" not in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Jobs of several processes are slow. They go first, so that no long one is left to run alone at the end."""
    for item in items:
        if "jobs" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: "jobs" not in item.fixturenames)


def pytest_collection_finish():
    """What the tests have imported is never garbage, and looking through it takes half a second each time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("docs") and item.config.option.markexpr != "docs":
        pytest.skip("takes minutes, and needs -m docs")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and -m gpu")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """No test writes to the user's cache or into the checkout."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_other_programs(monkeypatch):
    """The test that runs beside this one has no say in its verdict. `support/startup` does the same for jobs."""
    monkeypatch.setattr("audiobench.timing.clock.busy_ms", lambda cpus: 0.0)


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Rendering is most of a report's time. So figures are built in full, and rendered only where a test asks."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setenv("BLANK_PLOTS", "1")  # for `support/startup`
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank)


@pytest.fixture(params=["torch", "dali"])
def backend(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture(params=["torch", "torch_fast", "torch_device", "torch_fast backend.features=device", "dali"])
def any_backend(request):
    """Each translation of the stages."""
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture
def jobs():
    with closing(Jobs()) as started:
        yield started


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("AUDIOBENCH_CORPORA"):
        pytest.skip("AUDIOBENCH_CORPORA is not set")
    return Path(os.environ["AUDIOBENCH_CORPORA"])


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Eleven short clips, each of its own length."""
    folder = tmp_path_factory.mktemp("files")
    for number in range(11):
        write_audio(folder / f"clip{number:02d}.{'flac' if number % 2 else 'wav'}", 0.3 + 0.05 * number, seed=number)
    return folder


@pytest.fixture(scope="session")
def shards(files, tmp_path_factory):
    """The same clips, in three uneven shards."""
    folder, clips = tmp_path_factory.mktemp("shards"), sorted(files.iterdir())
    for number, part in enumerate((clips[:6], clips[6:10], clips[10:])):
        with tarfile.open(folder / f"part-{number}.tar", "w") as archive:
            for clip in part:
                archive.add(clip, clip.name)
    return folder


@pytest.fixture(params=["files", "shards"])
def corpus(request):
    return request.getfixturevalue(request.param)
