"""torch from source, and the projects on top of it, on small repositories that build real wheels."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from email.parser import BytesParser
from pathlib import Path

import pytest
from junitparser import JUnitXml
from packaging.version import Version

from apex_wheels.plan.config import load_config
from apex_wheels.system.uv import uv_program
from apex_wheels.system.versions import rocm_of
from tests.support.stack import TRITON_COMMIT, Stack
from tests.support.world import commit, git, write_files
from tests.support.world_index import PYTHON, sdk_files

LOADABLE_OP = """\
#include <torch/extension.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "amp_C"};
PyMODINIT_FUNC PyInit_amp_C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", c10_answer());
  return module;
}
"""
AUDIO = {
    "version.txt": "2.9.1",
    "torchaudio/__init__.py": "",
    "filter.cpp": "int filter() { return 1; }",
    "CMakeLists.txt": "project(audio CXX)\nadd_library(torchaudio SHARED filter.cpp)",
    "setup.py": """\
import os, subprocess, setuptools, torch
subprocess.check_call(["cmake", "-GNinja", "-Bbuild", "-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=../torchaudio/lib"])
subprocess.run(["cmake", "--build", "build"], check=True)
setuptools.Distribution.has_ext_modules = lambda _: True
setuptools.setup(name="torchaudio", packages=["torchaudio"], package_data={"": ["lib/*"]})
""",
}


@pytest.fixture
def stack(world):
    return Stack(world)


def requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        return BytesParser().parsebytes(archive.read(name)).get_all("Requires-Dist", [])


def outcomes(manifest):
    return {name: project["outcome"] for name, project in manifest["projects"].items()}


def only_these_checks(world, project, checks, **test_files):
    """The packaged checks and files need a real torch."""
    packaged = load_config(world.root).projects[project].smoke
    world.configure(f"projects.{project}.smoke", adam_dtypes=[], norm_dtypes=[])
    world.configure(f"projects.{project}.smoke.checks", **dict.fromkeys(packaged.checks, "") | checks)
    files = {name: {"enabled": False} for name in packaged.test_files}
    files |= {f"test/{name}.py": settings for name, settings in test_files.items()}
    world.configure(f"projects.{project}.smoke.test_files", **files)


def test_a_set_is_built_in_order_tested_elsewhere_and_published_with_its_torch(stack, tmp_path):
    world = stack.world
    loaded = "import rocm_sdk; assert rocm_sdk.preloaded == ['amdhip64'] and torch.kernel() == 7"
    only_these_checks(world, "pytorch", {"runs": loaded}, test_nn={})
    only_these_checks(world, "torchvision", {"is on our torch": loaded})
    only_these_checks(world, "apex", {"is linked to our torch": "import amp_C; assert amp_C.answer == 42"})
    world.configure("build", ops=["amp_C"])  # means nothing to the other two
    stack.push("apex", world.apex, {"csrc/amp_C.cpp": LOADABLE_OP})
    built = world.json("build", "--project", "torchvision, APEX,torch")
    assert [(row["project"], row["outcome"]) for row in built] == [
        (name, "built, not tested") for name in ("pytorch", "apex", "torchvision")
    ]

    torch = stack.manifest("pytorch")
    version = torch["wheel"]["version"]
    assert Version(version).public == "2.9.1" and rocm_of(Version(version)) == Version("7.2.4")
    assert requirements(stack.wheel("pytorch")) == ["rocm[libraries]==7.2.4", "triton==3.5.1+rocm7.2.4"]
    assert torch["sources"]["triton"]["commit"] == TRITON_COMMIT
    assert torch["projects"]["triton"]["version"] == "3.5.1+rocm7.2.4"
    for project in ("pytorch", "apex", "torchvision"):
        manifest = stack.manifest(project)
        assert outcomes(manifest) == {"pytorch": "built", "apex": "built", "torchvision": "built", "triton": "left out"}
        assert manifest["versions"]["torch"] == version
        assert manifest["versions"]["torch_commit"] == git(world.pytorch, "rev-parse", "HEAD")
    for project in ("apex", "torchvision"):
        assert requirements(stack.wheel(project)) == [f"torch=={version}"]
        assert stack.manifest(project)["torch_wheel"] == torch["wheel"]
    assert world.run("build", "--project", "torch,apex,torchvision").said.count("the wheel is reused") == 3
    in_shell = ("--", "python", "-c", "import torch; print(torch.__version__)")
    assert world.run("shell", *in_shell[:-1], f"import apex, torchvision; {in_shell[-1]}").stdout.strip() == version
    assert world.run("shell", "--no-build", "--project", "torch", *in_shell).stdout.strip() == version

    shutil.copytree(world.result(), world.result(work="runner"))
    shutil.rmtree(world.home / ".work")
    runner = {"APEX_WHEELS_WORKDIR": "runner", "APEX_WHEELS_CACHE": tmp_path / "runner-cache"}
    stack.plug_in_gpu()
    world.run("smoke", "--project", "torch,apex", env=runner)
    index = tmp_path / "published"
    answer = world.json("publish", "--dev", "--to", index, env=runner, code=3)
    assert {row["project"] for row in answer["published"]} == {"pytorch", "apex"}
    assert [row["project"] for row in answer["refused"]] == ["torchvision"]
    world.run("smoke", "--project", "torchvision", env=runner)
    published = world.json("publish", "--dev", "--to", index, env=runner)["published"]
    assert {row["project"] for row in published} == {"pytorch", "apex", "torchvision"}

    user = tmp_path / "user"
    subprocess.run([uv_program(), "venv", "-q", "--python", sys.executable, user], check=True)
    (command,) = (row["uv"] for row in published if row["project"] == "torchvision")
    env = os.environ | world.env | {"VIRTUAL_ENV": str(user)}
    subprocess.run(command.replace("uv", uv_program(), 1), shell=True, env=env, check=True)
    said = subprocess.check_output([user / "bin/python", "-Ic", "import torch, torchvision; print(torch.__version__)"])
    assert said.decode().strip() == version

    # The same inputs, but other bytes: what was built against the old wheel no longer belongs with it.
    folder = stack.result("pytorch", "runner")
    manifest = stack.manifest("apex", "runner")
    manifest["torch_wheel"]["sha256"] = "0" * 64
    (folder.parent / "manifest.json").write_text(json.dumps(manifest))
    assert "torch was built again after apex" in world.run("smoke", "--project", "apex", env=runner, code=1).said
    assert "another torch wheel" in world.run("publish", "--dev", "--to", index, env=runner, code=3).said


def test_one_failure_spares_the_others_unless_it_is_torch(stack):
    world = stack.world
    stack.push("apex", world.apex, {"csrc/norm.cu": "#error apex is broken\n"})
    stack.push("torchaudio", world.root / "audio", AUDIO)
    world.configure("projects.torchaudio", requires=[], programs=["cmake"])
    sessions = [f"build_{name}-{PYTHON}-release2.9" for name in ("apex", "torch", "torchaudio")]
    said = world.run("-s", *sessions, nox=True, code=1).said
    assert "apex is broken" in said and said.count("building, because") == 3
    manifest = stack.manifest("torchaudio")
    assert outcomes(manifest) == {"pytorch": "built", "apex": "failed", "torchaudio": "built", "triton": "left out"}
    assert manifest["projects"]["apex"]["reason"].startswith("compile: ")
    staged = world.json("publish", "--dev", "--staging", code=3)["published"]
    assert {row["project"] for row in staged} == {"pytorch", "torchaudio"}
    assert "the wheel is reused" in world.run("build", "--project", "torch").said, "the set does not shape torch"

    commit(world.pytorch, {"c10.cpp": "#error torch is broken\n"})
    rows = world.json("build", "--project", "torch,torchaudio", code=1)
    assert [row["outcome"] for row in rows] == ["failed", "left out"] and "torch is broken" in rows[0]["error"]
    assert "left out: torch was not built" in world.run("status", code=1).said
    for project in ("pytorch", "torchaudio"):
        assert outcomes(stack.manifest(project)) == {
            "pytorch": "failed",
            "torchaudio": "left out",
            "triton": "left out",
        }
        assert not list(stack.result(project).glob("*.whl"))


def test_the_test_files_decide_publishing_as_configured(stack):
    world = stack.world
    tests = {
        "test/test_wrong.py": "def test_right(): pass\ndef test_flaky(): assert False\n",
        "test/test_hangs.py": "import time\ndef test_hangs(): time.sleep(600)\n",
        "test/test_crashes.py": "import os\ndef test_crashes(): os.abort()\n",
        "test/test_skips.py": "import pytest\ndef test_skips(): pytest.skip('no GPU')\n",
    }
    commit(world.pytorch, tests)
    harmless = {"blocking": False}
    files = {"test_hangs": harmless | {"timeout_seconds": 2}, "test_crashes": harmless, "test_skips": harmless}
    only_these_checks(world, "pytorch", {}, **files, test_wrong={})
    stack.plug_in_gpu()
    assert "1 passed, 1 failed, 0 skipped: test_flaky" in world.run("build", "--project", "torch", code=1).said
    assert "smoke test failed" in world.run("publish", "--dev", code=3).said
    folder = stack.result("pytorch")
    checks = json.loads((folder / "smoke.json").read_text())["checks"]
    details = {check["group"]: check["detail"] for check in checks if check["outcome"] == "failed"}
    expected = {
        "hangs": "timed out after 2 s",
        "crashes": "no report",
        "skips": "no test ran",
    }
    for name, words in expected.items():
        assert words in details[f"test/test_{name}.py"]
    reports = {path.name: JUnitXml.fromfile(str(path)) for path in folder.glob("junit-*.xml")}
    assert len(reports) == 4
    assert [case.is_passed for suite in reports["junit-test-test_wrong.xml"] for case in suite] == [True, False]
    assert [case.is_error for suite in reports["junit-test-test_hangs.xml"] for case in suite] == [True]

    off = {name: {"enabled": False} for name in ("test_hangs", "test_crashes")}
    only_these_checks(world, "pytorch", {}, **off, test_wrong={"skip": ["flaky"]})
    said = world.run("build", "--project", "torch", code=1).said
    assert "an earlier failure stands" in said and "build.revision" in said
    only_these_checks(world, "pytorch", {"has a version": "assert torch.__version__"}, test_wrong=harmless)
    said = world.run("build", "--project", "torch").said
    assert "the wheel is reused" in said and "test/test_skips.py failed, which does not block" in said
    assert len(list(folder.glob("junit-*.xml"))) == 2
    assert world.json("publish", "--dev")["published"]


def test_a_system_rocm_and_the_compiler_cache(stack, tmp_path):
    world = stack.world
    write_files(tmp_path / "rocm", sdk_files(prefix="") | {".info/version": "7.2.4\n"})
    world.configure("compiler", cache="sccache")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"ROCM_HOME": tmp_path / "rocm", "PATH": path}
    arguments = ("build", "--project", "torch,torchvision", "--installed")
    assert "triton==3.5.1" in world.run(*arguments, env=env, code=4).said
    world.index.add("triton", "3.5.1")
    env["UV_DEFAULT_INDEX"] = world.index.folder.as_uri()
    world.run(*arguments, env=env)
    assert requirements(stack.wheel("pytorch")) == ["triton==3.5.1"]
    assert "torch/_rocm_init.py" not in zipfile.ZipFile(stack.wheel("pytorch")).namelist()
    assert stack.manifest("torchvision")["torch_wheel"] == stack.manifest("pytorch")["wheel"]

    commit(world.pytorch, {"manager.cpp": "int main() { return 1; }\n"})
    world.run("build", "--project", "torch", "--installed", env=env)
    counts = {"host_hits": 1, "host_misses": 1, "device_hits": 1, "device_misses": 0, "uncached": 0}
    assert stack.manifest("pytorch")["cache"] == {"tool": "sccache", **counts}


def test_a_wheel_must_hold_what_its_recipe_declares(stack):
    world = stack.world
    world.index.add_torch()
    image = ["torchvision/image*.so"]
    world.configure("projects.torchvision", contents=image, gpu_libraries=image, required_libraries=["libjpeg.so*"])
    said = world.run("build", "--project", "torchvision", code=1).said
    assert "`contents` has torchvision/image*.so" in said
    assert "Nothing in the wheel links to libjpeg.so*" in said
    assert "No library that matches torchvision/image*.so holds GPU code" in said
    manifest = stack.manifest("torchvision")
    assert outcomes(manifest) == {"pytorch": "left out", "torchvision": "failed"}
    assert manifest["projects"]["pytorch"]["version"] == "2.9.1+rocm7.2.4"
