"""`build --watch`, with real editors' habits, in the small world."""

import contextlib
import json
import os
import shutil
import signal
import threading
import zipfile

import pytest
import watchfiles

from apex_wheels.plan.folder import snapshot
from apex_wheels.system.file_events import folder_events
from apex_wheels.system.git_cache import GitCache
from tests.support import extension
from tests.support.gpu_world import make_testable
from tests.support.world import PYTHON, commit, git, is_running, wait_for, write_files

WAITING = "Ctrl-C ends the watch"


class Watching:
    """A running watch, and what it says."""

    def __init__(self, child):
        self.child, self.lines, self.read = child, [], 0
        for stream in (child.stdout, child.stderr):
            threading.Thread(target=self.lines.extend, args=[stream], daemon=True).start()

    def until(self, text=WAITING):
        """All that it has said since the last call, up to the line with this text."""

        def end():
            assert self.child.poll() is None, "".join(self.lines)
            return next((n + 1 for n in range(self.read, len(self.lines)) if text in self.lines[n]), None)

        start, self.read = self.read, wait_for(end)
        return "".join(self.lines[start : self.read])

    def stop(self, number=signal.SIGINT):
        self.child.send_signal(number)
        code = self.child.wait(60)
        assert "Traceback" not in "".join(self.lines)
        return code


@pytest.fixture
def watch(world):
    started = []

    def start(*arguments, **options):
        started.append(Watching(world.start(*arguments, "--watch", **options)))
        return started[-1]

    yield start
    for each in started:
        each.child.kill()
        print("".join(each.lines))


def save(path, text):
    """As editors do: the old file becomes a backup, and a new one takes its name."""
    path.with_name(f".{path.name}.swp").write_text(text)
    path.with_name(f"{path.name}___jb_tmp___").write_text(text)
    shutil.copy(path, f"{path}~")
    path.with_name(f"{path.name}___jb_tmp___").replace(path)


def returning(word):
    return f'const char* norm() {{ return "{word}"; }}\n'


def holds(wheel, word):
    with zipfile.ZipFile(wheel) as archive:
        return any(word.encode() in archive.read(name) for name in archive.namelist())


@pytest.mark.slow
def test_each_real_change_is_built_with_the_first_torch_and_nothing_ends_the_watch(world, watch):
    folder, source = world.apex, world.apex / "csrc/norm.cu"
    commit(folder, {".gitignore": "profiles/\n"})
    (folder / "work").mkdir()  # made by the user, so nothing hides it from git
    watching = watch("build", "--source-dir", folder, env={"APEX_WHEELS_WORKDIR": folder / "work"})
    assert watching.until().count("building, because") == 1

    world.index.add_torch("2.9.2")
    save(source, source.read_text())
    write_files(folder, {"profiles/run.csv": "1", "build.log": "1", "csrc/#norm.cu#": "1", "csrc/4913": ""})
    save(source, "not C++\n")
    said = watching.until()
    assert said.count("Changed: ") == 1 and "Changed: csrc/norm.cu\n" in said and "1 of 1 cells failed" in said

    folder.rename(world.root / "elsewhere")
    watching.until("is gone")
    shutil.copytree(world.root / "elsewhere", world.root / "copy", symlinks=True)
    (world.root / "copy").rename(folder)
    assert "Changed: " not in watching.until()

    save(source, returning("mended"))
    assert "audit passed" in watching.until()
    wheel = world.wheel(work=folder / "work")
    assert holds(wheel, "mended") and "torch.2.9.1" in wheel.name
    assert watching.stop(signal.SIGTERM) == 143


@pytest.mark.slow
def test_a_save_during_a_build_is_built_next_and_ctrl_c_leaves_no_compiler(world, watch):
    log, source = world.root / "compilers", world.apex / "csrc/norm.cu"
    world.configure("projects.apex.env", STUB_LOG=str(log), STUB_ROOM=str(world.root / "room"))
    write_files(world.root, {"room/.keep": "", "compilers": ""})

    def compilers():
        events = map(json.loads, log.read_text().splitlines())
        return [each["pid"] for each in events if each["event"] == "start" and "norm" in str(each["arguments"])]

    source.write_text("// stub: meet 3\n" + returning("first"))
    watching = watch("build", "--source-dir", world.apex)
    wait_for(compilers)
    save(source, returning("second"))
    (world.root / "room" / "go on").touch()
    assert watching.until().count("audit passed") == 2
    assert holds(world.wheel(), "second")

    save(source, "// stub: sleep 600\n")
    (compiler,) = wait_for(lambda: compilers()[2:])
    assert watching.stop() == 130
    assert not is_running(compiler)


@pytest.mark.slow
def test_a_project_is_watched_from_inside_its_own_folder(world, watch):
    write_files(world.home, extension.FILES)
    watching = watch("build", "--project", ".")
    assert watching.until().count("building, because") == 1
    shutil.rmtree(world.home / ".work")
    write_files(world.home, {"tiny_ext/__init__.py": '__version__ = "2.1.3"\n'})
    assert "Changed: tiny_ext/__init__.py\n" in watching.until()
    assert list(world.result().glob("tiny_ext/tiny_ext-2.1.3*.whl"))
    assert watching.stop() == 130


@pytest.mark.slow
def test_new_settings_are_built_and_wrong_ones_build_nothing(world, watch):
    source = world.apex / "csrc/norm.cu"
    source.write_text("const char* norm() { return WORD; }\n")
    world.configure("build", device_flags=['-DWORD="first_word"'])
    watching = watch("build", "--source-dir", world.apex)
    assert watching.until().count("building, because") == 1

    (world.home / "apex-wheels.toml").write_text("[build")
    watching.until("The watch goes on")
    save(source, f"{source.read_text()}// edited\n")
    world.configure("build", device_flags=['-DWORD="second_word"'])
    assert watching.until().count("building, because") == 1
    assert holds(world.wheel(), "second_word")
    assert watching.stop() == 130


@pytest.mark.slow
def test_a_nox_session_watches_a_prepared_tree_and_tests_each_build_on_the_gpu(world, watch):
    make_testable(world).run("patch")
    session = ["-s", f"build_apex-{PYTHON}-release2.9", "--", "--source-dir", world.tree]
    watching = watch(*session, nox=True, env={"STAND_IN_GPU": "gfx942"})
    assert "smoke passed" in watching.until()
    (world.tree / "csrc/norm.cu").write_text(returning("edited"))
    assert "smoke passed" in watching.until()
    assert holds(world.wheel(), "edited")
    assert watching.stop() == 130


@pytest.mark.slow
def test_what_cannot_be_watched_is_refused_at_once(world, call):
    folder, sdist = ["--source-dir", world.apex], extension.write_sdist(world.home / "tiny_ext-2.1.2.tar.gz")
    for flags in ([], ["--source-dir", sdist], ["--project", sdist], ["--torch-dir", world.pytorch]):
        assert "needs a folder to watch" in call("build", "--watch", *flags, code=2)
    assert "Leave out --slurm" in call("build", "--watch", *folder, "--slurm", code=2)
    assert "Leave out --json" in call("build", "--watch", *folder, "--json", code=2)
    assert "work folder too" in call("build", "--watch", *folder, code=2, env={"APEX_WHEELS_WORKDIR": world.apex})
    call("lock")
    replay = {"APEX_WHEELS_LOCK": world.home / ".work/lock.json"}
    assert "APEX_WHEELS_LOCK is set" in call("build", "--watch", code=2, env=replay)
    git(world.apex, "rm", "-q", "setup.py")
    assert "holds no setup.py" in call("build", "--watch", *folder, code=2)


def test_an_open_editor_does_not_change_the_source(world):
    cache = GitCache(world.root / "git", 60)
    save(source := world.apex / "csrc/norm.cu", source.read_text())
    write_files(world.apex, {"csrc/#norm.cu#": "", "4913": "", ".cache/clangd/index/a.cu.0F1E2D3C4B5A6978.idx": ""})
    (world.apex / "csrc/.#norm.cu").symlink_to("user@host.1")
    assert not snapshot(world.apex, cache).dirty
    write_files(world.apex, {"tests/4913/case.py": ""})
    assert snapshot(world.apex, cache).dirty


def test_saves_are_polled_for_where_the_system_has_no_watches_left(tmp_path, monkeypatch, caplog):
    real = watchfiles.watch

    def without_inotify(*folders, force_polling, **options):
        if not force_polling:
            raise OSError("OS file watch limit reached")
        yield from real(*folders, force_polling=True, **options)

    monkeypatch.setattr(watchfiles, "watch", without_inotify)
    (tmp_path / "csrc").mkdir()
    seen = []
    with contextlib.closing(
        folder_events([tmp_path], lambda path: seen.append(path) or path.suffix == ".cu")
    ) as events:
        next(events)
        (tmp_path / "csrc/new.cu").write_text("")
        next(events)
    assert tmp_path / "csrc/new.cu" in seen and "the files are polled" in caplog.text


def test_a_file_name_that_is_not_utf_8_does_not_end_the_watch(tmp_path):
    with contextlib.closing(folder_events([tmp_path], lambda path: True)) as events:
        next(events)
        (tmp_path / os.fsdecode(b"caf\xe9.cu")).write_text("")
        assert next(events) is None
