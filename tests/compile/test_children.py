"""A program that escapes the tracer must not let an outdated wheel be reused."""

import functools
import http.server
import subprocess
import threading
import zipfile
from pathlib import Path

import pytest

from tests.support.world import SETUP_PY, write_files


def with_output_of(world, *calls):
    lines = [f"open('apex/said.py', 'ab').write(subprocess.check_output({call}))" for call in calls]
    world.push({"setup.py": SETUP_PY.replace("# more", "\n".join(["import subprocess", *lines]))})


def said(world):
    with zipfile.ZipFile(world.wheel()) as wheel:
        return wheel.read("apex/said.py").decode()


@pytest.mark.slow
def test_a_child_with_an_empty_environment_is_still_traced(world):
    names = ("by-exec", "by-spawn", "by-env", "beside-a-preload", "by-the-loader")
    files = [str(world.root / name) for name in names]
    write_files(world.root, dict.fromkeys(names, "# old\n"))
    with_output_of(
        world,
        f"['/bin/cat', {files[0]!r}], env={{}}",
        f"['/bin/cat', {files[1]!r}], env={{}}, close_fds=False",
        f"'no-such-program 2>/dev/null; env -i cat {files[2]}', shell=True",
        f"['/bin/cat', {files[3]!r}], env={{'LD_PRELOAD': 'libm.so.6'}}",
        f"[{str(next(Path('/').glob('lib*/ld-linux*')))!r}, '/bin/cat', {files[4]!r}]",
        "'/sbin/ldconfig -p >/dev/null; git status >/dev/null', shell=True",
    )
    world.run("build")
    assert "the wheel is reused" in world.run("build").said
    assert all(file in (world.result() / "outside.json").read_text() for file in files)
    write_files(world.root, {"by-env": "# new\n"})
    assert files[2] in world.run("build").said and "# new" in said(world)


@pytest.mark.slow
def test_a_wheel_whose_build_ran_a_static_program_is_built_again(world):
    source = f'#include <stdio.h>\nint main() {{ return putchar(fgetc(fopen("{world.root}/digit", "r"))) < 0; }}'
    write_files(world.root, {"digit": "1", "reader.c": source})
    subprocess.run(["gcc", "-static", "reader.c", "-o", "reader"], cwd=world.root, check=True)
    with_output_of(world, f"['{world.root}/reader']")
    world.run("build")
    write_files(world.root, {"digit": "2"})
    assert "perhaps what reader read" in world.run("build").said
    assert set(said(world)) == {"2"}


@pytest.mark.slow
def test_a_wheel_whose_build_downloaded_something_is_built_again(world):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=world.root / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/table"
        download = f"import urllib.request; urllib.request.urlretrieve({address!r}, 'apex/said.py')"
        world.push({"setup.py": SETUP_PY.replace("# more", download)})
        for text in ("# old\n", "# new\n"):
            write_files(world.root, {"served/table": text})
            world.run("build")
            assert said(world) == text
        server.shutdown()
