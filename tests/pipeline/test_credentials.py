"""A password may stand in any URL of the settings. It reaches its own server, and no file or message."""

import os
import pty
import select
import shutil
import sys
import zipfile

import pytest

from apex_wheels.plan.config import load_config
from apex_wheels.plan.credentials import borrow_login
from apex_wheels.system.errors import UsageError
from apex_wheels.system.redaction import redact
from tests.support.git_server import private_host
from tests.support.results import make_wheel
from tests.support.world import write_files

BREAKING = """\
--- a/csrc/shim.h
+++ b/csrc/shim.h
@@ -1,2 +1,3 @@
+#error broken
 #ifdef __HIP_DEVICE_COMPILE__
 #define STEP 1
"""
LOGINS = {name: f"{name}-user:{name}-s3cret" for name in ("apex", "pytorch", "index", "files")}


@pytest.fixture
def url_of(world):
    world.env["GIT_ALLOW_PROTOCOL"] = "file:http"
    with private_host(world.root, LOGINS) as host:
        yield lambda folder, rest="": f"http://{LOGINS.get(folder, 'me:s3cret')}@{host}/{folder}{rest}"


def files_with_a_secret(*folders):
    def content(path):
        if path.suffix != ".whl":
            return path.read_bytes()
        with zipfile.ZipFile(path) as wheel:
            return b"".join(map(wheel.read, wheel.namelist()))

    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    assert paths
    return [path for path in paths if b"s3cret" in content(path)]


@pytest.mark.slow
def test_no_setting_leaks_and_a_replay_gives_each_server_its_own_login(world, call, url_of):
    helper = make_wheel(world.root / "files", "helper", "1.0")
    requirement, unused = f"helper @ {url_of('files', f'/{helper.name}')}", url_of("unused")
    world.configure("indexes.per-family", url=url_of("index", "/{family}/"))
    world.configure("indexes.multi-arch", url=unused)
    world.configure("projects.pytorch", origin=url_of("pytorch"), nightly_origin=unused, triton_origin=unused)
    world.configure("projects.apex", origin=url_of("apex"), cuda_origin=unused, requires=[requirement])
    world.configure("projects.apex.env", PIP_INDEX_URL=unused, SIGNED=f"{redact(unused)}?X-Amz-Signature=s3cret")
    world.configure("projects.apex.smoke", test_requires=[requirement], checks={"fetch": f"print('{unused}')"})
    world.configure("projects.apex.smoke.test_env", DATA=unused)
    world.configure("projects.apex.smoke.deep_env", DATA=unused.replace("http", "rediss"))
    world.configure("environment", tools=["build-tools", "ninja", requirement])
    world.configure("build", host_flags=[f"-DHOME_PAGE={unused}"])
    world.configure("compiler", remote_cache=unused)
    cache = world.root / "cache"
    world.env |= {"APEX_WHEELS_CACHE": cache, "UV_CACHE_DIR": world.root / "uv"}

    # Users have no login for this torch index, so the channel needs a copy of torch.
    said = call("build") + call("publish", "--dev", "--staging", "--with-torch", "--json") + call("status", "--json")
    said += call("lock", "--out", ".work/kept.json", "--json") + call("export-therock", "--run-id", "1")
    assert "s3cret" not in said and not files_with_a_secret(world.home / ".work", cache)

    for folder in (cache, world.root / "uv"):
        shutil.rmtree(folder)
    said = call("build", "--force", env={"APEX_WHEELS_LOCK": ".work/kept.json"})
    assert "s3cret" not in said and not files_with_a_secret(world.home / ".work", cache)

    write_files(world.home, {"patches/apex/1-break.patch": BREAKING})  # which leaves the scratch folder behind
    said = call("build", code=1)
    assert "compile-again" in said and "s3cret" not in said and not files_with_a_secret(world.home / ".work", cache)


@pytest.mark.slow
def test_an_origin_given_as_a_flag_does_not_leak(world, call, url_of):
    said = call("build", "--gitrepo-origin", url_of("apex")) + call("publish", "--dev", "--staging")
    assert "s3cret" not in said and not files_with_a_secret(world.home / ".work")


def test_an_origin_without_a_login_gets_none_from_its_neighbour():
    origins = ["https://me:pw@host/private.git", "https://host/public.git"]
    assert borrow_login("https://host/public.git", origins) == "https://host/public.git"
    assert borrow_login("https://host/private-submodule.git", origins) == "https://me:pw@host/private-submodule.git"
    assert borrow_login("https://elsewhere/private.git", origins) == "https://elsewhere/private.git"


def test_a_password_that_could_not_be_told_from_the_path_is_refused_unprinted(world):
    world.configure("projects.apex", requires=["helper @ https://me:s3/cret@host/helper.whl"])
    with pytest.raises(UsageError, match="percent-encoded") as refusal:
        load_config(world.home)
    assert "cret" not in str(refusal.value)


@pytest.mark.slow
def test_on_a_terminal_git_asks_for_the_login(world, call, url_of):
    world.configure("projects.pytorch", origin=redact(url_of("pytorch")))
    assert "credential helper" in call("checkout", code=4)

    child, terminal = pty.fork()
    if child == 0:
        os.chdir(world.home)
        program = "from apex_wheels.cli.program import main; main()"
        os.execve(sys.executable, [sys.executable, "-c", program, "checkout"], os.environ | world.env)
    shown, answers = "", dict(zip(("Username", "Password"), LOGINS["pytorch"].split(":"), strict=True))
    while "Tree:" not in shown and "error:" not in shown:
        assert select.select([terminal], [], [], 120)[0], shown
        shown += os.read(terminal, 4096).decode()
        question = shown.rpartition("\n")[2]
        if question.endswith("': "):
            os.write(terminal, f"{answers[question.split()[0]]}\n".encode())
    assert os.waitpid(child, 0)[1] == 0, shown
    assert (world.tree / "setup.py").is_file()


@pytest.mark.slow
def test_patience_with_a_slow_origin_is_a_setting(world, call):
    world.env["GIT_ALLOW_PROTOCOL"] = "file:http"
    for patience, code in ((1, 4), (60, 0)):
        with private_host(world.root, {}, delay=1.5 if code else 0.6) as host:
            world.configure("projects.apex", origin=f"http://{host}/apex")
            world.configure("environment", patience_seconds=patience)
            assert ("patience_seconds" in call("checkout", code=code)) == bool(code)
