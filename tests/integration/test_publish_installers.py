"""Real pip and uv against what was published. Small wheels on loopback stand in for PyPI and for AMD's index."""

import contextlib
import functools
import http.server
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.results import make_wheel
from tests.support.s3 import Relay, running_minio, tool
from tests.support.sites import INDEX, BucketSite, Desk, FolderSite, get

UV = Path(sys.executable).with_name("uv")
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
HERE = "{}.{}".format(*sys.version_info)
ROCM = "7.10.0a20251124"
OLD_TORCH, NEW_TORCH = f"2.9.1+rocm{ROCM}", f"2.11.0+rocm{ROCM}"
OLD, NEW = "1.9.0+rocm.7.10.0.torch.2.9.1", "1.11.0+rocm.7.10.0.torch.2.11.0"


class Cdn(http.server.SimpleHTTPRequestHandler):
    """Serves index.html for a folder and, like a bucket that may not be listed, 403 for what is absent."""

    def send_error(self, code, *rest):
        super().send_error(403 if code == 404 else code)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def served(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Cdn, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def offer(index, name, version, **options):
    folder = index / name.replace("_", "-")
    make_wheel(folder, name, version, **options)
    links = (f'<a href="{quote(path.name)}">{path.name}</a>' for path in folder.glob("*.whl"))
    (folder / "index.html").write_text("\n".join(links))


@pytest.fixture(scope="module")
def upstreams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstreams")
    for version in ("0.9.10.dev0", "1.9.0", "99"):
        offer(folder / "pypi", "apex", version)
    for name, version in (
        ("cxxfilt", "0.3"),
        ("cxxfilt", "0.4rc1"),
        ("rocm", "0.1"),
        ("torch", "2.9.1"),
        ("torch", "3"),
    ):
        offer(folder / "pypi", name, version)
    for torch in (OLD_TORCH, NEW_TORCH):
        needs = [f"rocm=={ROCM}", "amd-torch-device-gfx942; extra == 'device-gfx942'"]
        offer(folder / "amd", "torch", torch, requires=needs, extras=["device-gfx942"])
    offer(folder / "amd", "rocm", ROCM, requires=[f"rocm-sdk-core=={ROCM}"])
    offer(folder / "amd", "rocm_sdk_core", ROCM)
    offer(folder / "amd", "amd_torch_device_gfx942", "1")
    with served(folder) as url:
        yield url


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(params=["bucket", "cdn", "directory"])
def desk(request, tmp_path, minio, monkeypatch):
    site = BucketSite(minio) if request.param == "bucket" else FolderSite(tmp_path / "the index")
    desk = Desk(tmp_path / "home", site)
    with contextlib.ExitStack() as stack:
        if request.param == "bucket":
            monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
            monkeypatch.setenv("PATH", f"{tool('aws').parent}{os.pathsep}{os.environ['PATH']}")
        elif request.param == "cdn":
            site.url = stack.enter_context(served(site.root))
            desk.configure(f'[channels.dev]\nroot = "{site.to}"\nurl = "{site.url}"')
        yield desk


@pytest.fixture
def install(upstreams, tmp_path_factory):
    def run(line, python=HERE):
        """Run a pip or uv command line as printed, and give what it installed."""
        target = tmp_path_factory.mktemp("target")
        program, *words = shlex.split(line)
        start = [sys.executable, "-m", "pip"] if program == "pip" else [UV]
        options = ["--no-compile"] if program == "pip" else ["--python", sys.executable]
        options += ["--target", target, "--only-binary", ":all:", "--python-version", python]
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
        settings |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        settings |= {"UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}
        settings |= dict.fromkeys(["PIP_INDEX_URL", "UV_INDEX_URL"], f"{upstreams}pypi/")
        done = subprocess.run([*start, *words, *options], env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return dict(path.stem.split("-") for path in target.glob("*.dist-info"))

    return run


def build(desk, upstreams, python, branch, version, torch):
    packages = {"torch": torch, "rocm": ROCM, "index": f"{upstreams}amd/", "multi_arch": True}
    packages["pins"] = tuple(f"{name}=={ROCM}" for name in ("rocm", "rocm-sdk-core", "rocm-sdk-devel"))
    packages["pins"] += (f"torch=={torch}", "amd-torch-device-gfx942==1")
    return desk.build(python, branch, version=version, packages=packages, requires=["cxxfilt"])


def test_the_printed_commands_resolve_and_pass_over_pypis_apex(desk, upstreams, install):
    # The store makes no difference to the Pythons, so one of them is tried with all five.
    pythons = PYTHONS if isinstance(desk.site, BucketSite) else [HERE]
    for python in pythons:
        build(desk, upstreams, python, "release/2.9", OLD, OLD_TORCH)
    published = desk.dev("publish", "--json").json["published"]
    expected = {"apex": OLD, "torch": OLD_TORCH, "cxxfilt": "0.3", "amd_torch_device_gfx942": "1"}
    for python, wheel in zip(pythons, published, strict=True):
        for installer in ("pip", "uv"):
            assert install(wheel[installer], python) == expected | {"rocm": ROCM, "rocm_sdk_core": ROCM}


@pytest.mark.parametrize("desk", ["bucket"], indirect=True)
def test_a_bucket_serves_its_copies_of_torch_and_the_shared_form(desk, upstreams, install, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{upstreams}pypi/")
    build(desk, upstreams, HERE, "release/2.9", OLD, OLD_TORCH)
    shared = desk.dev("publish", "--with-torch", "--json").json["published"][0]["shared"]
    assert upstreams not in get(shared["pip"].split()[-1]).decode()
    assert [install(line)["torch"] for line in shared.values()] == [OLD_TORCH] * 2
    desk.dev("verify-index")
    desk.dev("yank", f"apex=={OLD}")
    desk.dev("prune", "--older-than", 0, "--yes")
    assert not [key for key in desk.site.snapshot() if key.startswith("_torch/")]


def test_as_the_only_index_it_gives_the_newest_wheel_that_is_not_yanked(desk, upstreams, install):
    build(desk, upstreams, HERE, "release/2.9", OLD, OLD_TORCH)
    build(desk, upstreams, HERE, "release/2.11", NEW, NEW_TORCH)
    desk.dev("publish")
    lines = [f"{name} install --no-deps --index-url {desk.site.url}{INDEX} apex" for name in ("pip", "uv pip")]
    assert [install(line) for line in lines] == [{"apex": NEW}] * 2
    desk.dev("yank", f"apex=={NEW}")
    assert [install(line) for line in lines] == [{"apex": OLD}] * 2
    assert install(f"{lines[1]}=={NEW}") == {"apex": NEW}


@pytest.mark.parametrize("desk", ["bucket"], indirect=True)
@pytest.mark.parametrize("installer", ["pip install", "uv pip install --index-strategy unsafe-best-match"])
def test_pinning_torch_finds_its_apex_from_metadata_alone(desk, upstreams, install, installer, minio):
    for branch, version, torch in (("release/2.9", OLD, OLD_TORCH), ("release/2.11", NEW, NEW_TORCH)):
        packages = {"torch": torch, "index": f"{upstreams}amd/", "pins": (f"torch=={torch}",)}
        desk.build(HERE, branch, version=version, packages=packages)
    desk.dev("publish")
    with Relay(minio) as relay:
        ours = desk.site.url.replace(minio.endpoint, relay.endpoint) + INDEX
        found = install(f"{installer} --index-url {ours} --extra-index-url {upstreams}amd/ torch==2.9.1 apex")
    assert (found["apex"], found["torch"]) == (OLD, OLD_TORCH)
    assert {path.rpartition(".")[2] for _, path in relay.seen if quote(NEW) in path} == {"metadata"}
