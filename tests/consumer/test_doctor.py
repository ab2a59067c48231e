"""`doctor`, for a machine and for a user's interpreter."""

import functools
import http.server
import re
import shlex
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from urllib.parse import quote

import pytest
from rocm_bootstrap import _platform

from apex_wheels.plan.config import load_config
from apex_wheels.plan.this_machine import machine_family
from apex_wheels.records.lock import Lock
from apex_wheels.system.uv import uv_program
from apex_wheels.toolchains.rocm import Rocm
from tests.support import binaries
from tests.support.results import TORCH, VERSION, make_result
from tests.support.world import write_files
from tests.support.world_index import PYTHON, Index, sdk_files

OPS = ("amp_C", "fused_layer_norm_cuda")


def lacks(report):
    return {check["subject"]: f"{check['detail']} {check['fix']}" for check in report["checks"] if not check["ok"]}


@functools.cache
def library(target):
    return binaries.library(hip=[binaries.plain_bundle([target])])


@pytest.fixture
def user(world, call):
    """Installs a torch and an apex into an environment of their own, and examines it."""
    venv.create(world.root / "their env", symlinks=True)
    site = next((world.root / "their env").glob("lib/*/site-packages"))

    def examine(files, *flags, version="1.9.0", requires=(), torch=TORCH, hip="7.2", gfx="gfx94X-dcgpu", **options):
        declared = {"torch/__init__.py": "raise SystemExit", "torch/version.py": f"hip = {hip!r}"}
        write_files(site, binaries.wheel_members(declared, "torch", torch) if torch else {})
        write_files(site, binaries.wheel_members(files, "apex", version, requires=requires))
        family = ["--gfx", gfx] if gfx else []
        return call.json("doctor", "--interpreter", world.root / "their env", *family, *flags, **options)

    examine.site = site
    return examine


def prebuilt(target="gfx942"):
    return {"apex/optimizers/__init__.py": "", **{f"{op}.cpython-311.so": library(target) for op in OPS}}


def test_a_sound_installation_passes(user):
    report = user(prebuilt("gfx942:xnack-"), requires=[f"torch=={TORCH}"])
    assert report["ok"] and len(report["checks"]) == 5
    assert report["install"]["command"].endswith(f"apex-wheels build --python {PYTHON} --gfx gfx94X-dcgpu --installed")


def test_pypis_apex_is_named(user):
    report = user({"apex/views.py": ""}, version="0.9.10.dev0", requires=["pyramid>1.1.2"], code=1)
    assert "pip uninstall apex" in lacks(report)["apex"]


@pytest.mark.parametrize(
    ("options", "files", "wanted"),
    [
        ({"requires": ["torch==2.9.1+rocm7.1"]}, {}, "2.9.1+rocm7.1"),
        ({}, {"apex/git_version_info_installed.py": "torch_info = {'version': '2.8', 'hip_version': '7.2'}"}, "2.8"),
        ({"version": "1.10.0"}, {}, "2.10"),
    ],
)
def test_a_torch_that_does_not_match(user, options, files, wanted):
    found = lacks(user(prebuilt() | files, code=1, env={"ROCM_HOME": "any"}, **options))
    assert (
        list(found) == ["apex and torch"] and f"built for torch {wanted}, but torch {TORCH}" in found["apex and torch"]
    )


def test_a_gpu_without_code_and_a_torch_without_rocm(user):
    found = lacks(user(prebuilt() | {"amp_C.cpython-311.so": library("gfx90a")}, hip=None, code=1))
    assert "no code for gfx942 in amp_C" in found["GPU code"] and "CPU only" in found["torch"]


def test_jit_needs_a_compiler(user, world):
    jit, env = {"apex/op_builder/all_ops.py": ""}, {"ROCM_HOME": world.root / "rocm"}
    assert "would compile on first use, and this machine lacks hipcc" in lacks(user(jit, code=1, env=env))["ops"]
    write_files(world.root, sdk_files(prefix="rocm/") | {"their env/bin/ninja": "#!/bin/sh\n"})
    assert user(jit, env=env)["ok"]


def test_prebuilt_ops_of_a_jit_style_apex_need_a_rocm_home(user, world, monkeypatch):
    monkeypatch.setattr(Rocm, "standard_home", world.root / "absent")
    files, env = prebuilt() | {"apex/op_builder/all_ops.py": ""}, {"ROCM_HOME": "", "ROCM_PATH": "", "PATH": world.root}
    assert "Set ROCM_HOME" in lacks(user(files, code=1, env=env))["ops"]
    assert user(files, env=env | {"ROCM_HOME": "any"})["ok"]
    assert user(files | {"_apex_runtime/__init__.py": ""}, env=env)["ok"], "our own wheels need none"


def test_a_folder_that_shadows_the_wheel_is_named(user, world):
    write_files(world.home, {"apex/README.md": "A clone has no __init__.py at its top, so it hides nothing."})
    files = prebuilt() | {"apex/__init__.py": ""}
    assert f"{world.home / 'apex'} hides no installed wheel" in str(user(files))
    write_files(world.home, {"apex/__init__.py": "raise SystemExit('it must not be imported')"})
    assert f"{world.home / 'apex'} hides the installed wheel" in lacks(user(files, code=1))["import path"]
    (world.home / "apex" / "__init__.py").unlink()
    write_files(world.root, {"old build/amp_C.py": ""})
    found = lacks(user(files, code=1, env={"PYTHONPATH": world.root / "old build"}))
    assert f"{world.root}/old build/amp_C.py hides" in found["import path"]


@pytest.mark.parametrize("folder", ["on the path", "their env/lib"])
def test_an_old_libstdcxx_is_named(user, world, folder):
    def standard_library(place, version):
        (world.root / place).mkdir(exist_ok=True)
        return binaries.versioned_library(world.root / place / "libstdc++.so.6", version)

    linked = standard_library("builder", "GLIBCXX_3.4.30")
    op = binaries.library(binaries.calling("versioned"), hip=[binaries.plain_bundle(["gfx942"])], links=[linked])
    files, env = prebuilt() | {"amp_C.cpython-311.so": op}, {"LD_LIBRARY_PATH": world.root / "on the path"}
    assert user(files, env=env)["ok"]
    old = standard_library(folder, "GLIBCXX_3.4.29")
    found = lacks(user(files, code=1, env=env))
    assert f"{old} is too old for this wheel, which needs GLIBCXX_3.4.30" in found["C++ library"]


@pytest.mark.parametrize("own", ["torch/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7"])
def test_another_rocm_on_the_library_path_is_named_with_torchs_own(user, world, own):
    write_files(world.root, {"rocm-6.4/lib/libamdhip64.so.6": "theirs"})
    env = {"LD_LIBRARY_PATH": f"/nowhere:{world.root}/rocm-6.4/lib"}
    assert user(prebuilt(), env=env)["ok"], "a torch without a copy of its own uses the machine's"
    write_files(user.site, {own: "torch's"})
    found = lacks(user(prebuilt(), code=1, env=env))["GPU runtime"]
    assert f"{world.root}/rocm-6.4/lib/libamdhip64.so.6" in found and str(user.site / own) in found
    assert user(prebuilt(), env={"LD_LIBRARY_PATH": (user.site / own).parent})["ok"]


@pytest.mark.slow
def test_a_missing_device_package_comes_with_the_line_that_adds_it(user, world):
    index = Index(world.root / "multi-arch")
    index.add("rocm-sdk-device-gfx942", "7.2.4")
    index.add("amd-torch-device-gfx942", TORCH, requires=["rocm-sdk-device-gfx942==7.2.4"])
    behind_extra = [f"amd-torch-device-gfx942=={TORCH}; extra == 'device-gfx942'"]
    index.add(
        "torch", TORCH, {"torch/__init__.py": "", "torch/version.py": "hip = '7.2'"}, behind_extra, ["device-gfx942"]
    )
    world.configure("indexes.multi-arch", url=index.folder.as_uri())
    python = world.root / "their env/bin/python"
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", python]
    subprocess.run([*pip, "install", "-q", "--index-url", index.folder.as_uri(), "torch"], check=True)

    found = lacks(user(prebuilt(), torch=None, code=1))
    assert list(found) == ["device packages"] and "lacks amd-torch-device-gfx942" in found["device packages"]
    line = shlex.split(found["device packages"].rpartition("came from: ")[2])
    assert line[:3] == [str(python), "-m", "pip"] and "--extra-index-url" not in line
    subprocess.run([*pip, *line[3:], "-q"], check=True)
    assert user(prebuilt(), torch=None)["ok"]
    shutil.rmtree(user.site / "rocm_sdk_device_gfx942-7.2.4.dist-info")
    assert "lacks rocm-sdk-device-gfx942" in lacks(user(prebuilt(), torch=None, code=1))["device packages"]
    found = lacks(user(prebuilt("gfx950"), torch=None, gfx="gfx950-dcgpu", code=1))
    assert "has no device-gfx950 extra" in found["device packages"]


@pytest.mark.slow
def test_the_discrete_gpu_is_chosen_beside_an_integrated_one(user, world, monkeypatch):
    nodes = {"1/properties": "simd_count 4\ngfx_target_version 100306\n"}
    write_files(world.root / "nodes", nodes)
    monkeypatch.setattr(_platform, "KFD_TOPOLOGY", world.root / "nodes")
    config = load_config(world.home)
    assert machine_family(config) == "gfx103X-all"

    write_files(world.root / "nodes", {"2/properties": "simd_count 192\ngfx_target_version 110000\n"})
    assert machine_family(config) == "gfx110X-all"
    report = user(prebuilt("gfx1100"), gfx=None)
    assert "integrated gfx1036" in report["checks"][-1]["detail"] and "gfx110X-all" in report["install"]["command"]
    assert report["checks"][-1]["fix"] == "Set HIP_VISIBLE_DEVICES=1."
    assert "integrated" not in str(user(prebuilt("gfx1100"), gfx=None, env={"HIP_VISIBLE_DEVICES": "1"})["checks"])
    assert "no code for gfx1100" in lacks(user(prebuilt("gfx1036"), gfx=None, code=1))["GPU code"]
    assert user(prebuilt("gfx90a"), gfx=None, env={"HSA_OVERRIDE_GFX_VERSION": "9.0.10"})["ok"]


@pytest.mark.slow
def test_the_install_line_fits_the_python_the_torch_and_the_gpu(user, world, call):
    dist = world.home / ".work" / "dist"
    wheel = make_result(dist, PYTHON)
    make_result(dist, PYTHON, "release/2.10", version="1.10.0+newer", packages={"torch": "2.10.0+rocm7.2.4"})
    make_result(dist, PYTHON, gfx="gfx950-dcgpu", version="1.9.1+other.gpu")
    make_result(dist, "3.10", version="1.9.2+other.python")
    call("publish", "--dev", "--to", "site")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=world.home / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        world.configure("channels.nightly", url=f"http://127.0.0.1:{server.server_port}")
        try:
            public = user(prebuilt("gfx90a"), code=1)["install"]["command"]
        finally:
            server.shutdown()
    assert f"/apex-{quote(VERSION)}-" in public and f":{server.server_port}/v2/gfx94X-dcgpu/" in public

    line = user(prebuilt("gfx90a"), "--to", "site", code=1)["install"]["uv"]
    subprocess.run([uv_program(), *shlex.split(line)[1:], "--offline", "--no-deps", "--no-cache", "-q"], check=True)
    (installed,) = world.root.glob("their env/lib/*/site-packages/apex/__init__.py")
    assert installed.read_bytes() == zipfile.ZipFile(wheel).read("apex/__init__.py")


def test_a_wheel_that_is_only_staged_is_found_and_called_so(user, world, call):
    make_result(world.home / ".work" / "dist", PYTHON)
    call("publish", "--dev", "--to", "site", "--staging")
    advice = user(prebuilt("gfx90a"), "--to", "site", code=1)["install"]
    assert f"-staging/gfx94X-dcgpu/apex-{quote(VERSION)}-" in advice["command"] and "only in staging" in advice["note"]


def test_what_is_no_python_is_refused(call):
    assert "no such program" in call("doctor", "--interpreter", "absent", code=2)
    assert "is not a working Python" in call("doctor", "--interpreter", "true", code=2)


@pytest.mark.slow
def test_a_machine_that_builds_need_not_test(world, call):
    assert list(lacks(call.json("doctor"))) == ["GPU of gfx94X-dcgpu"]
    assert "Fix: Copy the cell's result folder" in call("doctor", "--need", "test", code=1)
    assert "repository is not set" in call("doctor", "--need", "publish", "--channel", "nightly", code=1)
    found = lacks(
        call.json("doctor", "--need", "build", "--python", "3.99", "--torch", "2.8", code=1, env={"CXX": "absent++"})
    )
    assert set(found) == {"C++ compiler", "Python 3.99", "release/2.8 for gfx94X-dcgpu"}
    assert "uv python install 3.99" in found["Python 3.99"]
    world.configure("projects.extra", distribution="extra", origin=(world.root / "absent").as_uri())
    assert "absent" in call("doctor", "--need", "build", "--project", "extra", code=1)


def test_slurm_tests_cells_of_different_runs_in_one_job(world, call):
    dist = world.home / ".work" / "dist"
    make_result(dist, "3.10")
    path = make_result(dist, "3.11").with_name("manifest.json")
    path.write_text(re.sub(r'"only"(?!: \[)', '"other"', path.read_text()))  # the lock's keys, not the recipe's list
    write_files(
        world.root, {f"slurm/{name}": "#!/bin/sh\nexit 1\n" for name in ("sbatch", "squeue", "scancel", "srun")}
    )
    world.configure("slurm.smoke.gfx94X-dcgpu", partition="mi300")
    assert "Slurm refused the job" in call("smoke", "--slurm", code=2, env={"PATH": world.root / "slurm"})
    (handed,) = world.home.glob(".work/slurm/*/lock.json")
    assert [entry.python for entry in Lock.read(handed).cells.values()] == ["3.10", "3.11"]


def test_slurm_is_asked_for_before_anything_is_submitted(world, call):
    make_result(world.home / ".work" / "dist")
    assert "not on PATH" in call("smoke", "--slurm", code=2, env={"PATH": world.root})
    world.configure("slurm.build", partition="cpu\nrm -rf x")
    assert "slurm.build.partition" in call("build", "--slurm", code=2)
