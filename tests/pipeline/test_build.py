"""Whole builds in the small world. tests/integration has the slower ones."""

import subprocess
import sys
import sysconfig
import zipfile

import pytest

from apex_wheels.system import interpreters
from apex_wheels.system.workspace import sha256_of
from tests.support.world import CELL, PYTHON, SETUP_PY, git, write_files
from tests.support.world_index import sdk_files, torch_files


def outcomes(world):
    return {name: stage["outcome"] for name, stage in world.manifest()["stages"].items()}


@pytest.mark.slow
def test_from_a_nox_session_to_a_staged_wheel(world):
    hostile = {"PYTORCH_ROCM_ARCH": "gfx906", "BUILD_VERSION": "9", "CFLAGS": "--no-such-flag", "CPATH": "/nowhere"}
    assert "built, not tested" in world.run("-s", f"build_apex-{PYTHON}-release2.9", nox=True, env=hostile).said
    manifest, wheel = world.manifest(), world.wheel()
    assert outcomes(world) == {
        **dict.fromkeys(
            ("lock", "checkout", "patch", "environment", "hipify", "compile", "package", "audit"), "passed"
        ),
        "smoke": "not tested",
    }
    assert all((world.result() / stage["log"]).is_file() for stage in manifest["stages"].values())
    assert manifest["sources"].keys() == {"pytorch", "apex", "apex-wheels"}
    assert manifest["sources"]["apex"]["commit"] == git(world.apex, "rev-parse", "HEAD")
    assert (manifest["versions"]["hip"], manifest["versions"]["rocm"]) == ("7.2.53211", "7.2.4")
    assert manifest["wheel"]["sha256"] == sha256_of(wheel)
    metadata = zipfile.ZipFile(wheel).read(f"apex-{manifest['wheel']['version']}.dist-info/METADATA").decode()
    assert "Requires-Dist: torch==2.9.1+rocm7.2.4\n" in metadata
    assert "manylinux" in wheel.name
    libraries = world.json("audit", wheel)["libraries"]
    assert [(library["targets"], library["runpath"]) for library in libraries] == [(["gfx942"], [])] * 2

    assert "the wheel is reused" in world.run("build").said
    said = world.run("-s", f"smoke_apex-{CELL}", nox=True, code=1).said
    assert "needs gfx942" in said and "built, not tested" in said
    assert CELL in world.run("publish", "--dev", code=3).said
    assert world.json("publish", "--dev", "--staging")["published"][0]["sha256"] == sha256_of(wheel)


@pytest.mark.slow
def test_a_failed_build_shows_the_first_error_and_keeps_a_manifest_but_no_older_wheel(world):
    write_files(world.result(), {"apex-1.9.0-yesterday.whl": "old", "smoke.json": "{}"})
    world.push({"csrc/norm.cu": "#warning harmless\nint broken() { return undeclared; }\n"})
    said = world.run("build", code=1).said
    assert "\ncsrc/norm.cu:2:23: error:" in said and "harmless" not in said
    assert f"Log: {world.result()}/logs/compile.log" in said
    assert outcomes(world)["compile"] == "failed" and world.manifest()["wheel"] is None
    assert not list(world.result().glob("*.whl")) and not (world.result() / "smoke.json").exists()


@pytest.mark.slow
def test_a_wheel_without_a_declared_op_fails_by_name(world):
    world.push({"setup.py": SETUP_PY.replace("# more", 'del ops["amp_C"]')})
    assert "amp_C" in world.run("build", code=1).said.partition("failed its audit")[2]
    world.run("publish", "--dev", "--staging", code=3)


@pytest.mark.slow
def test_a_pin_from_another_release_is_refused_before_anything_is_installed(world):
    world.push({"version.txt": "\ufeff1.11.0\r\n"})
    assert "release/2.9 pairs with apex 1.9, but version.txt says 1.11.0" in world.run("build", code=1).said
    assert "environment" not in outcomes(world)


@pytest.mark.slow
def test_a_missing_python_fails_the_session(world):
    world.configure("matrix", pythons=["3.99"])
    said = world.run("-s", "build_apex-3.99-release2.9", nox=True, code=1).said
    assert "3.99-release2.9-gfx94X-dcgpu" in said and "uv python install 3.99" in said
    forced = world.run("-s", "build_apex-3.99-release2.9", "--force-python", PYTHON, nox=True, code=1).said
    assert f"is for Python 3.99, not {PYTHON}" in forced


def test_a_python_without_headers_does_not_hide_one_that_has_them(tmp_path, monkeypatch):
    real = interpreters.describe(sys.executable)
    bare = real.changed(include=tmp_path)
    monkeypatch.setattr(interpreters, "describe", lambda candidate: candidate)
    for candidates, chosen in (([bare, real], real), ([bare], bare)):
        monkeypatch.setattr(interpreters, "_candidates", lambda _, found=candidates: found)
        assert interpreters.find_python(PYTHON) == chosen


def test_an_unreachable_upstream_is_exit_4(world):
    world.configure("projects.pytorch", origin="https://me:s3cret@example.invalid/pytorch.git")
    said = world.run("build", code=4).said
    assert "https://example.invalid/pytorch.git" in said and "mirror" in said
    assert "s3cret" not in said + (world.home / ".work" / "lock.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "hipcc", "rocm", "cause"),
    [
        ({"hip": None}, "7.2.0", "7.2.4", "is not a ROCm build"),
        (
            {"hip": "7.1.0"},
            "7.12.60370-490c8d4a00",
            "7.12.0",
            "says HIP 7.12.60370-490c8d4a00, and torch.version.hip in",
        ),
        ({"hip": "7.16.0", "rocm": "10.1.0"}, "7.16.1", "10.0.0", "is ROCm 10.0.0, but torch.version.rocm"),
        ({"hip": "7.16.0", "rocm": "10.1.0"}, "7.16.1", "10.1.0", None),
    ],
)
def test_an_installed_torch_and_rocm_are_checked_against_each_other(world, torch, hipcc, rocm, cause):
    venv, sdk = world.root / "container", world.root / "opt rocm"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    files = torch_files("2.9.1+git1234", **torch) | {
        "torch-2.9.1+git1234.dist-info/METADATA": "Name: torch\nVersion: 2.9.1+git1234\n",
        "tools.pth": sysconfig.get_path("purelib"),
    }
    write_files(venv / "lib" / f"python{PYTHON}" / "site-packages", files)
    write_files(sdk, sdk_files(hipcc, prefix="") | {".info/version": f"{rocm}-99\n"})
    world.configure("indexes.per-family", url=(world.root / "nowhere").as_uri())
    env = {"PATH": f"{venv}/bin:{sysconfig.get_path('scripts')}:/usr/bin:/bin", "ROCM_HOME": sdk}
    said = world.run("build", "--installed", env=env, code=1 if cause else 0).said
    assert cause in said if cause else "+rocm.10.1.0.stable.torch.2.9.1" in world.wheel().name
