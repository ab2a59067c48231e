"""The mirror's parts, without its large downloads."""

import hashlib
import io
import os
import re
import signal
import subprocess
import sys
import tarfile
import threading
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
from packaging.metadata import Metadata

from tools.mirror import build, debian, downloads, origins, sdk, stubs, torch_wheel
from tools.mirror.cache import MirrorError, once, run
from tools.mirror.dists import Member, text_member, write_wheel
from tools.mirror.families import FAMILIES, families_within
from tools.mirror.index import write_index, write_indexes
from tools.mirror.jit_tree import OPS, write_jit_tree
from tools.mirror.server import serve

PROJECT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    downloads.pip_settings.cache_clear()
    yield
    downloads.pip_settings.cache_clear()


def test_a_killed_run_leaves_nothing_that_the_next_one_trusts(tmp_path):
    script = (
        "import os, pathlib, sys; from tools.mirror.cache import once\n"
        "once(pathlib.Path(sys.argv[1]), lambda new: ((new / 'half').touch(), os.kill(os.getpid(), 9)))"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "made"], cwd=PROJECT)
    assert killed.returncode == -signal.SIGKILL
    once(tmp_path / "made", lambda new: (new / "whole").touch())
    assert [path.name for path in tmp_path.glob("*/*")] == ["whole"]


def test_parallel_runs_fill_a_folder_once_and_a_new_key_refills_it(tmp_path):
    calls = []

    def fill(new):
        calls.append(new)
        time.sleep(0.1)
        (new / f"call{len(calls)}").touch()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: once(tmp_path / "made", fill, "old"), range(2)))
    assert len(calls) == 1
    assert [path.name for path in once(tmp_path / "made", fill, "new").glob("call*")] == ["call2"]


def test_download_follows_pips_index_checks_the_hash_and_caches(tmp_path, monkeypatch):
    wheel = write_wheel(tmp_path, "demo", "1+x", [])
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    write_index(tmp_path / "simple", {wheel.name: wheel})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{server.server_port}/simple/")
        assert downloads.download("demo", wheel.name, digest).read_bytes() == wheel.read_bytes()
        with pytest.raises(MirrorError, match="not the expected file") as wrong:
            downloads.download("demo", wheel.name, "0" * 64)
        with pytest.raises(MirrorError, match=r"has no other\.whl"):
            downloads.download("demo", "other.whl", "1" * 64)
        server.shutdown()
    assert downloads.download("demo", wheel.name, digest).exists()
    with pytest.raises(MirrorError, match="Could not download") as unreachable:
        downloads.download("demo", wheel.name, "2" * 64)
    assert "secret" not in f"{wrong.value} {unreachable.value}"


def test_pip_fetches_a_local_version_through_the_pages(tmp_path):
    folder = tmp_path / "a b"
    folder.mkdir()
    wheel = write_wheel(folder, "demo-part", "1+rocm7.2", [text_member("demo.py", "")])
    write_index(folder / "simple", {wheel.name: wheel})
    assert "1%2Brocm7.2" in (folder / "simple/demo-part/index.html").read_text()
    index = (folder / "simple").as_uri()
    run(sys.executable, "-m", "pip", "download", "-i", index, "-d", tmp_path / "got", "demo-part")
    assert (tmp_path / "got" / wheel.name).read_bytes() == wheel.read_bytes()
    run(sys.executable, "-m", "wheel", "unpack", "-d", tmp_path, wheel)  # checks RECORD


def test_the_indexes_have_amds_habits(tmp_path):
    write_indexes(tmp_path, nights=3)
    with serve(tmp_path) as bucket:

        def torches(index):
            page = requests.get(f"{bucket.url}/{index}/torch/", timeout=60)
            return re.findall(r'href="(.*?)"', page.text) if page.ok else page.status_code

        def branches(index):
            return {re.search(r"torch-(2\.\d+)", link)[1] for link in torches(index)}

        assert branches("v2/gfx1151") == {f"2.{minor}" for minor in range(7, 13)}
        assert branches("whl-multi-arch") == {f"2.{minor}" for minor in range(9, 15)}
        assert branches("whl-next") == {f"2.{minor}" for minor in range(12, 16)}
        assert torches("v2/gfx90a") == 403
        assert all(link.startswith("../") and "#" not in link for link in torches("v2/gfx1151"))
        newest = [link for link in torches("whl-next") if "2.14.0%2Brocm10.1.0a20260930" in link]
        assert newest and not any("cp310" in link for link in newest)

        url = f"{bucket.url}/whl-next/torch/{newest[0]}"
        bucket.sent.clear()
        assert requests.get(url, headers={"Range": "bytes=0-1"}, timeout=60).content == b"PK"
        assert bucket.sent.total() == 2
        for absent in (f"{url}.metadata", url.replace("%2B", "+")):
            assert requests.get(absent, timeout=60).status_code == 403


def test_debians_archive_is_told_from_other_vendors():
    targets = (
        "http://vendor.invalid/apt/ bookworm main\n"
        "http://local.invalid/debian/ bookworm-updates main\n"
        "http://local.invalid/debian/ bookworm main\n"
    )
    assert debian.archives(targets) == ("http://local.invalid/debian", "http://local.invalid/debian-security")
    security = "http://other.invalid/ bookworm-security main\n"
    assert debian.archives(targets + security)[1] == "http://other.invalid"
    with pytest.raises(MirrorError, match="no Debian 12"):
        debian.archives("http://local.invalid/ubuntu/ noble main\n")


def test_rocm_is_found_after_it_moves_to_sid_and_no_other_version_is_taken():
    madison = (
        " hipcc | 7.3.0-1~exp1 | http://local.invalid/debian experimental/main amd64 Packages\n"
        " hipcc | 7.2.4-2 | http://local.invalid/debian sid/main amd64 Packages\n"
    )
    suites = ("experimental", "sid")
    assert debian.choose(madison, debian.Packages("hipcc=7.2.4-2", suites)) == ["hipcc=7.2.4-2"]
    with pytest.raises(MirrorError, match=r"no longer has hipcc=7\.2\.4-1 .* 7\.2\.4-2, 7\.3\.0-1~exp1"):
        debian.choose(madison, debian.Packages("hipcc=7.2.4-1", suites))


def test_a_family_is_served_only_if_the_compiler_knows_all_its_targets():
    assert set(FAMILIES["dcgpu-all"]) == {"gfx908", "gfx90a", "gfx942", "gfx950", "gfx1250"}
    assert set(families_within(["gfx942", "gfx1200"])) == {"gfx942", "gfx94X-dcgpu", "gfx94X-all", "gfx1200"}


def test_torch_asks_for_rocm_in_place_of_cuda():
    cuda = (
        "Metadata-Version: 2.4\nName: torch\nVersion: 2.9.1\nRequires-Dist: sympy\n"
        "Requires-Dist: nvidia-cudnn-cu12==9\nRequires-Dist: triton==3\n\nText\n"
    )
    rocm = Metadata.from_email(torch_wheel.rocm_metadata(cuda))
    assert str(rocm.version) == "2.9.1+rocm7.2.4"
    assert [str(each) for each in rocm.requires_dist if not each.marker] == ["sympy", "rocm[libraries]==7.2.4"]
    assert "device-gfx942" in rocm.provides_extra
    names = {}
    exec(torch_wheel.rocm_version_module("__version__ = '2'\ncuda: str = '12.8'\nhip: str = None\n"), names)
    assert (names["__version__"], names["cuda"], names["hip"]) == ("2.9.1+rocm7.2.4", None, "7.2.53211")


def test_stubs_let_a_library_load_and_abort_loudly_when_called(tmp_path):
    (tmp_path / "real.c").write_text('int gone(void); int puts(char*); int f(void) { puts("hi"); return gone(); }')
    run("gcc", "-shared", "-fPIC", "-nostdlib", "real.c", "-o", "real.so", cwd=tmp_path)
    stubs.write_stubs([tmp_path / "real.so"], tmp_path)
    script = "from ctypes import *; CDLL('./libtorch_cuda.so', RTLD_GLOBAL); CDLL('./real.so').f()"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT
    assert "compile-only and has no gone" in done.stderr


def test_rocm_sdk_expands_devel_on_demand(tmp_path):
    sdist = sdk.write_rocm(tmp_path / "index", ["gfx1200", "gfx1201"], libraries="rocm-sdk-libraries")
    site = tmp_path / "site"
    site.mkdir()
    run("tar", "-xf", sdist, "--strip-components=1", cwd=site)
    ask = partial(run, sys.executable, "-S", "-m", "rocm_sdk", cwd=site)
    assert (ask("version"), ask("targets")) == ("7.2.4\n", "gfx1200;gfx1201\n")
    with pytest.raises(MirrorError, match=r"(?s)exited with 1.*rocm\[devel\]"):
        ask("path", "--root")

    tarball = io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("bin/hipcc"))
    tarball.seek(0)
    members = [text_member("rocm_sdk_devel/__init__.py", ""), Member("rocm_sdk_devel/_devel.tar", tarball)]
    with zipfile.ZipFile(write_wheel(tmp_path, "rocm-sdk-devel", "7.2.4", members)) as wheel:
        wheel.extractall(site)
    assert ask("path", "--bin") == f"{site}/_rocm_sdk_devel/bin\n"
    assert (Path(ask("path", "--root").strip()) / "bin/hipcc").exists()
    record = (site / "rocm_sdk_devel-7.2.4.dist-info/RECORD").read_text()
    assert "_rocm_sdk_devel/bin/hipcc" in record
    assert "_devel.tar" not in record
    assert not (site / "rocm_sdk_devel/_devel.tar").exists()


def test_origins_have_the_same_commits_whatever_the_users_git_settings(tmp_path, monkeypatch):
    def commit_in(name):
        origin = origins.write_origin(tmp_path / name, ["master"], lambda tree: (tree / "f").write_bytes(b"a\r\n"), "")
        return origins.git(origin, "rev-parse", "master")

    first = commit_in("one.git")
    (tmp_path / ".gitconfig").write_text("[core]\nautocrlf = true\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_AUTHOR_NAME", "someone")
    assert commit_in("t w o.git") == first
    pytorch = origins.write_pytorch_origin(tmp_path / "pytorch.git", tmp_path / "t w o.git", first)
    row = origins.git(pytorch, "show", "release/2.9:related_commits").splitlines()[0].split("|")
    assert row[:5] == ["ubuntu", "pytorch", "apex", "release/1.9.0", first]
    assert first in run("git", "ls-remote", row[5])


@pytest.mark.parametrize("index", [None, "http://local.invalid/simple?a=$b"])
def test_the_env_file_and_the_function_agree_in_any_folder(tmp_path, monkeypatch, index):
    if index:
        monkeypatch.setenv("PIP_INDEX_URL", index)
    root = tmp_path / "it's a $folder [1]"
    (tmp_path / "env").write_text(build.env_script(root, build.CONFIG_2021))
    base = {"PATH": os.defpath}
    lines = run("sh", "-c", ". ./env; . ./env; env", cwd=tmp_path, env=base).splitlines()
    sourced = dict(line.split("=", 1) for line in lines if not line.startswith(("PWD=", "SHLVL=", "_=")))
    assert sourced == build.environment(root, base)
    assert sourced["PATH"] == f"{root}/bin:{os.defpath}"
    assert sourced.get("UV_DEFAULT_INDEX") == index
    config = tomllib.loads(build.config_text(root, ["3.12"], f"{root.as_uri()}/index"))
    assert config["indexes"]["per-family"]["url"] == f"{root.as_uri()}/index/v2/{{family}}/"


def test_an_unknown_python_is_refused_before_anything_is_made(tmp_path):
    with pytest.raises(MirrorError, match=r"Python 3\.9\. Choose from 3\.10"):
        build.build_mirror(tmp_path / "mirror", ["3.9"])
    assert not (tmp_path / "mirror").exists()


def test_the_jit_tree_is_committed_whole_and_its_shims_are_lazy(tmp_path):
    (tmp_path / "setup.py").write_text("# given\n")
    commit = write_jit_tree(tmp_path / "origin", tmp_path / "setup.py")
    run("git", "clone", "--branch=release/1.9.0", "origin", "clone", cwd=tmp_path)
    tree = tmp_path / "clone"
    assert origins.git(tree, "rev-parse", "HEAD") == commit
    assert (tree / "setup.py").read_text() == "# given\n"
    assert (tree / "apex/csrc").is_symlink()
    assert all((tree / f"apex/op_builder/{op.module}.py").exists() for op in OPS)
    ask = partial(run, sys.executable, "-S", "-c", cwd=tree / "compatibility")
    assert ask("import amp_C; print(hasattr(amp_C, '__file__'))") == "False\n"
    with pytest.raises(MirrorError, match="ImportError: amp_C did not load"):
        ask("import amp_C; amp_C.launch")
