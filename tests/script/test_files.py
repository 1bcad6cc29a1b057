"""Whatever a script does to files, each that existed is put back, and what it wrote is kept."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from audiobench.distributed.launcher import Place
from audiobench.script.files import journal as journals
from audiobench.script.files import strangers
from audiobench.script.files.commands import calls_in
from audiobench.script.files.jobs import JobJournal, undo_all
from audiobench.script.files.journal import Journal
from audiobench.script.files.keeper import FILE_EVENTS, Keeper
from audiobench.script.files.native import connect_keeping
from audiobench.script.files.undoing import undo

LONG_AGO_S = 10**9
_keepers = []  # an audit hook cannot be removed
sys.addaudithook(lambda event, arguments: _keepers and event in FILE_EVENTS and _keepers[0].on_event(event, arguments))


def refuse(cause):
    raise SystemExit(cause)


def state(folder="run"):
    def of(path):
        if path.is_symlink():
            return path.readlink()
        status = path.stat()
        return (status.st_mode, status.st_mtime_ns, path.read_bytes()) if path.is_file() else status.st_mode

    return {str(path): of(path) for path in Path(folder).rglob("*")}


@pytest.fixture
def journal(tmp_path):
    """With an earlier run in the folder."""
    for name in ("log.txt", "last.pt", "old/a.pt", "old/deep/b.pt"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(f"the earlier {name}\n")
        os.utime(Path("run", name), (LONG_AGO_S, LONG_AGO_S))
    Path("run/best.pt").symlink_to("last.pt")
    Path("run/twin.pt").hardlink_to("run/last.pt")
    Path("run/empty").mkdir()
    journal = Journal(tmp_path / "journal")
    journal.create()
    return journal


def run(journal, code, *, in_training=True):
    keeper = Keeper(journal, [], refuse)

    def shell(line):
        for call in calls_in(["sh", "-c", line], Path.cwd()):
            keeper.keep(call.changes(), by_command=True)
        subprocess.run(line, shell=True, check=True)

    def connect(name):
        import sqlite3

        return connect_keeping(keeper, sqlite3.connect, name, isolation_level=None)

    if in_training:
        journal.note_training(0.0)
    _keepers.append(keeper)
    try:
        exec(f"import os, shutil, tempfile\n{code}", {"Path": Path, "shell": shell, "connect": connect})
    finally:
        _keepers.clear()


DEEDS = [
    "Path('run/log.txt').write_text('new')",
    "Path('run/best.pt').write_text('new')",
    "with open('run/log.txt', 'a') as log: log.write('new')",
    "with open('run/log.txt', 'r+') as log: log.write('new')",
    "Path('run/last.tmp').write_text('new'); os.replace('run/last.tmp', 'run/last.pt')",
    "os.rename('run/log.txt', 'run/log.1'); Path('run/log.1').write_text('new')",
    "os.link('run/log.txt', 'run/log.2'); Path('run/log.2').write_text('new')",
    "os.rename('run/old', 'run/older'); Path('run/older/deep/b.pt').write_text('new')",
    "shutil.rmtree('run'); os.mkdir('run'); Path('run/old').write_text('new')",
    "os.remove('run/log.txt'); os.mkdir('run/log.txt'); Path('run/log.txt/in').write_text('new')",
    "os.remove('run/best.pt'); Path('run/new.pt').write_text('new'); os.symlink('new.pt', 'run/best.pt')",
    "os.chmod('run/last.pt', 0o400); Path('run/log.txt').touch(); Path('run/.done').write_text('new')",
    "with tempfile.TemporaryDirectory() as at: Path(at, 'a').write_text('new'); shutil.move(f'{at}/a', 'run/last.pt')",
    "shell('cd run && rm -rf old *.pt; echo new > log.txt')",
    "shell('echo new >> run/log.txt 2>&1; mv run/old run/empty')",
    "shell('echo new > run/a; cp run/a run/last.pt; ln -sf a run/best.pt')",
    "shell('if [ -d run ]; then LC_ALL=C rm -rf run/old; fi; echo new > run/a')",
    "shell('ls run/*.pt | xargs rm; for at in run/old/*; do rm -r $at; done; echo new > run/a')",
    "shell('mkdir run/b; echo new > run/b/a.pt'); shell('cp -r run/b/. run/old')",
    "shell('sed -i s/earlier/new/ run/log.txt')",
]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("deed", DEEDS)
def test_every_file_is_put_back_and_what_was_written_is_kept(journal, monkeypatch, deed, is_large):
    if is_large:
        monkeypatch.setattr(journals, "MOST_OVERWRITTEN_BYTES", 0)
    before = state()
    run(journal, deed)
    assert state() != before
    files = undo(journal, Path("report"))
    assert (state(), files.left, journal.folder.exists()) == (before, [], False)
    assert Path("run/twin.pt").samefile("run/last.pt")
    assert any("new" in path.read_text() for path in Path("report/files").rglob("*") if path.is_file())


@pytest.mark.parametrize("seed", range(25))
def test_any_sequence_of_deeds_is_undone(journal, seed, capfd):
    before = state()
    deeds = random.Random(seed).choices(DEEDS, k=6)
    run(journal, "\n".join(f"try:\n  {deed}\nexcept Exception: pass" for deed in deeds))
    undo(journal, Path("report"))
    assert state() == before, deeds


def test_a_file_that_is_too_large_to_copy_is_not_edited(journal, monkeypatch):
    monkeypatch.setattr(journals, "MOST_EDITED_BYTES", 5)
    before = state()
    with pytest.raises(SystemExit, match=r"last\.pt, which could not be kept.*mode 'r'"):
        run(journal, "with open('run/last.pt', 'r+') as file: file.write('new')")
    assert (undo(journal, Path("report")).left, state()) == ([], before)


def test_a_log_that_is_truncated_after_it_is_opened_for_appending(journal):
    before = state()
    run(journal, "with open('run/log.txt', 'a') as log: log.truncate(0)")
    undo(journal, Path("report"))
    assert state() == before


def test_without_hard_links_files_are_copied(journal, monkeypatch):
    def no_link(*arguments, **keywords):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", no_link)
    before = state()
    run(journal, "with open('run/log.txt', 'a') as log: log.write('new')\nshutil.rmtree('run/old')")
    undo(journal, Path("report"))
    assert state() == before


def test_a_file_that_cannot_be_kept_is_not_changed(journal, monkeypatch):
    def no_room(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(journals.shutil, "copy2", no_room)
    before = state()
    with pytest.raises(SystemExit, match=r"log\.txt, which could not be kept: No space"):
        run(journal, DEEDS[0])
    assert state() == before


@pytest.mark.parametrize("is_large", [False, True])
def test_a_database_is_put_back(journal, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("audiobench.script.files.native.MOST_OVERWRITTEN_BYTES", 0)
    subprocess.run([sys.executable, "-c", "import sqlite3; sqlite3.connect('run/a.db').execute('create table t (x)')"])
    before = state()
    run(
        journal,
        "db = connect('run/a.db'); db.execute('pragma journal_mode=wal'); db.execute('insert into t values (1)')",
    )
    assert undo(journal, Path("report")).restored == [str(Path("run/a.db").resolve())]
    assert state() == before


def test_new_files_of_start_up_stay_unless_training_rewrote_them(journal):
    run(journal, "Path('run/config').write_text('a'); Path('run/init.pt').write_text('a')", in_training=False)
    journal.note_training(time.time())
    run(journal, "open('run/config', 'a').write('b'); Path('run/init.pt').write_text('b')", in_training=False)
    files = undo(journal, Path("report"))
    assert ([Path(path).name for path in files.left], Path("run/config").read_text()) == (["config"], "ab")
    assert (Path("run/init.pt").exists(), Path("report/files/run/init.pt").read_text()) == (False, "b")


def test_caches_and_temporary_files_are_left_alone(journal):
    cache = Path(os.environ["XDG_CACHE_HOME"])
    cache.mkdir(exist_ok=True)
    run(journal, f"Path('{cache}/model').write_text('a')\nwith tempfile.NamedTemporaryFile() as file: file.write(b'a')")
    files = undo(journal, Path("report"))
    assert (files.moved, files.left, (cache / "model").read_text()) == ([], [], "a")


def test_a_file_that_another_program_changed_meanwhile_is_left(journal, monkeypatch):
    monkeypatch.setattr(strangers, "OPENING_SECONDS", 0)
    watch = strangers.StrangerWatch(journal)
    run(journal, "Path('run/log.txt').write_text('ours'); Path('run/last.pt').write_text('ours')")
    watch.look()
    Path("run/log.txt").write_text("another program's")
    watch.look()
    files = undo(journal, Path("report"))
    assert [Path(path).name for path in (*files.left, *files.restored)] == ["log.txt", "last.pt"]
    assert Path("run/log.txt").read_text() == "another program's"
    assert Path("report/originals/run/log.txt").read_text() == "the earlier log.txt\n"


def test_a_long_save_that_ends_in_a_rename_is_not_another_programs(journal, monkeypatch):
    monkeypatch.setattr(strangers, "OPENING_SECONDS", 0)
    before, watch = state(), strangers.StrangerWatch(journal)
    with journal.at_work():
        journal.keep(Path("run/log.txt").resolve(), "overwrite")
        watch.look()
        Path("partial").write_text("new")
        Path("partial").replace("run/log.txt")
        watch.look()
    watch.look()
    undo(journal, Path("report"))
    assert state() == before


def test_a_cache_variable_that_names_a_whole_disk_exempts_only_its_caches(journal, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("run").resolve()))
    run(journal, f"{DEEDS[0]}; os.mkdir('run/torch'); Path('run/torch/model').touch()")
    assert [Path(path).name for path in undo(journal, Path("report")).moved] == ["log.txt"]


def test_a_log_that_another_program_has_open_is_left(journal):
    with Path("run/log.txt").open("a") as theirs:
        run(journal, DEEDS[2])
        print("theirs", file=theirs, flush=True)
        undo_all(journal, lambda: Path("report"))
    assert Path("run/log.txt").read_text().endswith("newtheirs\n")


def test_the_next_profile_finishes_after_a_kill_and_spares_a_later_real_run(journal, monkeypatch):
    def finish(leftover):
        undo_all(leftover, lambda: Path("report"))

    killed = JobJournal(Place(), finish)
    run(killed.journal, "shutil.rmtree('run/old'); Path('run/last.pt').write_text('cut short')")
    JobJournal(Place(), finish)
    assert not Path("run/old").exists()  # a profile that is still running keeps its journal
    killed._running.close()
    killed._undoing.close()
    monkeypatch.setattr(strangers, "PULSE_SECONDS", 0.02)
    time.sleep(0.05)
    Path("run/last.pt").write_text("a real run's")
    JobJournal(Place(), finish)
    assert Path("run/old/deep/b.pt").read_text() == "the earlier old/deep/b.pt\n"
    assert Path("run/last.pt").read_text() == "a real run's"
