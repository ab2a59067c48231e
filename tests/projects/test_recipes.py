"""Recipes without a compile: their settings, their locks, and trees with submodules."""

import shutil
import subprocess
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from apex_wheels.audit import Expectation, audit_wheel
from apex_wheels.compile.cache import CompilerCache
from apex_wheels.compile.cmake import cmake_environment
from apex_wheels.compile.launching import Launcher
from apex_wheels.compile.progress import compiled_files
from apex_wheels.plan.commits import SourceChoice
from apex_wheels.plan.config import load_config
from apex_wheels.plan.resolve import Resolver
from apex_wheels.plan.version import History, Identity
from apex_wheels.projects import Project
from apex_wheels.projects.pytorch import add_sdk_loader
from apex_wheels.records.cell import Cell
from apex_wheels.records.manifest import Ops
from apex_wheels.records.settings import Build, Family
from apex_wheels.source.submodules import address_of
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.versions import rocm_of
from apex_wheels.system.workspace import Workspace
from apex_wheels.toolchains.host import HostCompiler
from tests.support import binaries
from tests.support.in_process import Call
from tests.support.stack import SDK_LIBRARY, TRITON_COMMIT, Stack
from tests.support.world import commit, git, write_files
from tests.support.world_index import PYTHON

RELEASE = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")
NEW = '[projects.new]\ndistribution = "new"\norigin = "file:///new"\n'


@pytest.fixture
def stack(world, monkeypatch):
    for name in ("UV_CACHE_DIR", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, world.env[name])
    return Stack(world)


def lock_of(world, *projects, cell=RELEASE, with_packages=True, **choice):
    resolver = Resolver(
        load_config(world.home), Workspace.locate(world.home), SourceChoice(projects[0], **choice), projects
    )
    return resolver.lock([cell], with_packages=with_packages)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (NEW + 'tests = ["../secrets"]', "not a path inside the source tree"),
        (NEW + 'builder = "cmake"\nops = ["x"]', "needs builder"),
        (NEW + 'smoke.test_files."tests/test_x.py" = {}', "would not reach the runner"),
        (NEW + 'env."A=1" = ""', "cannot be set as a variable"),
        (NEW + 'smoke.test_env.A = "\\u0000"', "cannot be set as a variable"),
        (NEW + 'version_variables = ["A=1"]', "takes names of variables"),
        (NEW + 'pairs_with_torch = "{major}.{minor}"', "two numbers"),
        (NEW + 'smoke.checks.sums = "assert (1"', "checks.sums: this is not valid Python.*line 1"),
        (NEW.replace('"new"', '"torch"'), "Only .projects.pytorch. may build torch"),
        (NEW.replace(".new]", ".logs]"), "cannot be called logs"),
        ('[projects.new]\norigin = "file:///new"', "distribution: Field required"),
    ],
)
def test_a_wrong_recipe_is_explained(tmp_path, settings, complaint):
    (tmp_path / "apex-wheels.toml").write_text(settings)
    with pytest.raises(UsageError, match=complaint):
        load_config(tmp_path)


def test_the_packaged_test_files_can_be_changed_one_by_one(tmp_path):
    (tmp_path / "apex-wheels.toml").write_text(
        '[projects.Torch.smoke.test_files]\n"test/test_nn.py" = { blocking = false }'
    )
    recipes = load_config(tmp_path).projects
    blocking = {name: file.blocking for name, file in recipes["pytorch"].smoke.active_files.items()}
    names = ("nn", "torch", "unary_ufuncs", "binary_ufuncs", "autograd")
    assert blocking == {f"test/test_{name}.py": name != "nn" for name in names}


def test_a_check_may_be_indented(tmp_path):
    (tmp_path / "apex-wheels.toml").write_text(NEW + 'smoke.checks.sums = """\r\n  a = 1\r\n  b = a + 1\r\n  """')
    names = {}
    exec(load_config(tmp_path).projects["new"].smoke.checks["sums"], names)
    assert names["b"] == 2


def test_a_check_that_is_commented_out_is_off_and_does_not_pass(tmp_path):
    (tmp_path / "apex-wheels.toml").write_text(NEW + 'smoke.checks.sums = "# assert torch.ones(2).sum() == 2"')
    assert load_config(tmp_path).projects["new"].smoke.checks == {"sums": ""}


def test_listed_files_always_get_a_pytest_that_can_run_them(tmp_path):
    (tmp_path / "apex-wheels.toml").write_text('[projects.torchvision.smoke]\ntest_requires = ["scipy"]')
    recipes = load_config(tmp_path).projects
    assert recipes["torchvision"].smoke.requirements == ("pytest", "scipy")
    (wanted,) = (each for each in map(Requirement, recipes["pytorch"].smoke.requirements) if each.name == "pytest")
    assert "9.2.0" not in wanted.specifier, "it has no `path` argument for the hook in PyTorch's conftest.py"


@pytest.mark.parametrize("rocm", ["7.2.4", "10.1.0a20260807", "7.10.0rc0", "7.10.0b2", "7.10.0.dev0", "7.2.4.post1"])
def test_our_own_torch_names_its_rocm(rocm):
    history = History("a" * 40, 0, datetime(2026, 1, 1, tzinfo=UTC))
    identity = Identity(Version("2.9.1"), "rocm", Version(rocm), None, history, "gfx94X-dcgpu", "0" * 16)
    assert rocm_of(identity.full()) == rocm_of(identity.therock()) == Version(rocm)


def test_triton_is_the_build_of_the_pinned_commit_for_the_same_rocm(stack):
    world = stack.world
    shutil.rmtree(world.index.folder / "triton")
    world.index.add("triton", "3.5.1+git99999999.rocm7.2.4")
    world.index.add("triton", "3.6.0+rocm7.2.4")
    problem = lock_of(world, "pytorch").problem_of(RELEASE)
    assert problem.exit_code == 4 and f"Triton 3.5.1 at {TRITON_COMMIT}" in problem.cause

    for rocm in ("7.2.4", "7.3.0"):
        world.index.add("triton", f"3.5.1+git{TRITON_COMMIT[:8]}.rocm{rocm}")
    world.index.add_rocm("7.3.0")
    assert lock_of(world, "pytorch").packages_of(RELEASE).triton.endswith("rocm7.3.0")
    world.configure(("torch", "release/2.9"), rocm="7.2.4")
    packages = lock_of(world, "pytorch").packages_of(RELEASE)
    assert (packages.rocm, packages.triton) == ("7.2.4", f"3.5.1+git{TRITON_COMMIT[:8]}.rocm7.2.4")


@pytest.mark.slow
def test_pins_come_from_the_torch_that_is_built_and_nightly_takes_its_own_branches(stack):
    world = stack.world
    older_torch, older_vision = (git(origin, "rev-parse", "HEAD") for origin in (world.pytorch, stack.vision))
    stack.push("torchvision", stack.vision, {"new": ""})
    lock = lock_of(world, "pytorch", "torchvision", ref=older_torch, with_packages=False)
    assert lock.sources_of(RELEASE).projects["torchvision"].commit == older_vision

    tips = [commit(origin, {}, branch="nightly") for origin in (world.pytorch, stack.vision)]
    nightly = Cell(PYTHON, "nightly", RELEASE.gfx)
    lock = lock_of(world, "torchvision", "pytorch", cell=nightly, with_packages=False)
    assert [lock.sources_of(nightly).projects[name].commit for name in lock.projects] == tips


@pytest.mark.slow
def test_submodules_are_checked_out_patched_saved_and_converted(stack, capsys):
    call = Call(stack.world, capsys)
    world, tree = stack.world, stack.tree
    shutil.rmtree(world.index.folder)
    upstream = call.json("checkout", "--project", "torch")["pytorch"]["commit"]
    assert git(tree, "rev-list", "HEAD~") == upstream, "no history is fetched"
    assert (tree / "third_party/fmt/deps/inner/inner.h").read_text() == "#define INNER 2\n"

    edits = {"c10.cpp": "// CUDA, patched\n", "third_party/fmt/deps/inner/inner.h": "#define INNER 3\n"}
    commit(tree, edits, "Both")
    assert "Split it" in call("save-patches", "--project", "torch", code=3)
    git(tree, "reset", "-q", "--hard", "HEAD~")
    for name, text in reversed(edits.items()):
        commit(tree, {name: text}, f"Change {name[-5:]}")
    call("save-patches", "--project", "torch")
    series = world.home / "patches/pytorch-release2.9"
    (inner,) = (series / "third_party/fmt/deps/inner").iterdir()
    assert "--- a/inner.h" in inner.read_text() and len(list(series.glob("*.patch"))) == 1

    shutil.rmtree(tree)
    prepared = call.json("hipify", "--project", "torch")["pytorch"]
    assert [patch["outcome"] for patch in prepared["patches"]] == ["applied", "applied"]
    assert git(tree, "show", "HEAD~:c10.cpp") == "// CUDA, patched"
    assert (tree / "c10.cpp").read_text() == "// HIP, patched\n"
    assert (tree / "third_party/fmt/deps/inner/inner.h").read_text() == "#define INNER 3\n"
    converted = git(tree, "diff", "--name-only", "HEAD~").split()
    assert converted == ["aten/kernel.hip", "c10.cpp", "third_party/fmt/fmt.h"]
    assert "No patch has changed" in call("save-patches", "--project", "torch")

    inner.write_text(inner.read_text().replace("INNER 2", "INNER 9"))
    assert "third_party/fmt/deps/inner/inner.h, hunk 1" in call("patch", "--project", "torch", code=1)


def test_edits_inside_a_submodule_of_the_users_folder_are_not_dropped_in_silence(stack, tmp_path):
    folder = tmp_path / "mine"
    git(tmp_path, "clone", "-q", "--recurse-submodules", stack.world.pytorch.as_uri(), folder)
    assert not lock_of(stack.world, "pytorch", folder=folder, with_packages=False).problem_of(RELEASE)
    write_files(folder, {"third_party/fmt/fmt.h": "edited"})
    problem = lock_of(stack.world, "pytorch", folder=folder, with_packages=False).problem_of(RELEASE)
    assert "third_party/fmt has uncommitted changes" in problem.cause


@pytest.mark.parametrize("parent", ["https://host.invalid/", "git@host.invalid:", "file:///", "/"])
def test_a_relative_submodule_address(parent):
    assert address_of("../../other/fmt.git", f"{parent}rocm/pytorch.git") == f"{parent}other/fmt.git"


@pytest.mark.parametrize("url", ["/home/me/private", "file:///home/me/private"])
def test_a_remote_tree_cannot_name_a_local_submodule(url):
    with pytest.raises(StageFailed, match="folder of this machine"):
        address_of(url, "https://host.invalid/pytorch.git")


def test_a_recipe_can_allow_host_libraries_and_partial_targets(tmp_path):
    bundles = [binaries.plain_bundle(targets) for targets in (["gfx942", "gfx950"], ["gfx942"])]
    library = binaries.library(hip=bundles, needs=["libjpeg.so.62"])
    wheel = binaries.write_wheel(tmp_path, {"vision/_C.so": library}, name="vision", tag="cp312-cp312-linux_x86_64")
    strict = Expectation(targets=("gfx942", "gfx950"), toolchain="rocm", ops=Ops(style="classic", prebuilt=()))
    first, second = audit_wheel(wheel, strict).problems
    assert "only some of its 2 bundles" in first and "libjpeg.so.62" in second
    report = audit_wheel(wheel, strict.changed(host_libraries=("libjpeg.so*",), partial_targets=True))
    assert report.ok and report.earned_platform_tag == "linux_x86_64" and first in report.not_checked


def test_the_audit_of_torch_allows_what_aotriton_links(tmp_path):
    files = {"torch/lib/libaotriton_v2.so": binaries.library(needs=["libamdhip64.so.7", "liblzma.so.5"])}
    wheel = binaries.write_wheel(tmp_path, files, name="torch", tag="cp312-cp312-linux_x86_64")
    allowed = load_config(tmp_path).projects["pytorch"].host_libraries
    ops = Ops(style="classic", prebuilt=())
    expected = Expectation(targets=("gfx942",), toolchain="rocm", ops=ops, host_libraries=allowed)
    assert audit_wheel(wheel, expected).problems == ()


def test_torch_finds_a_library_of_the_sdk_that_no_list_names(tmp_path):
    files = {
        "rocm_sdk/__init__.py": SDK_LIBRARY,
        "rocm_sdk/libnew.so.0": binaries.library(soname="libnew.so.0"),
        "torch/lib/libtorch_python.so": binaries.library(needs=["libnew.so.0", "libomp.so"]),
        "rocm_sdk/llvm/lib/libomp.so": binaries.library(soname="libomp.so"),
    }
    write_files(tmp_path, files)
    add_sdk_loader(tmp_path)
    code = "import ctypes, torch._rocm_init as sdk; sdk.initialize(); ctypes.CDLL('torch/lib/libtorch_python.so')"
    result = subprocess.run([sys.executable, "-Sc", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_cmake_recipe_sees_each_compile_once_however_it_is_started(tmp_path):
    write_files(tmp_path, {f"rocm/bin/{name}": "#!/bin/sh\n" for name in ("hipcc", "clang++")})
    write_files(tmp_path, {"rocm/bin/g++": '#!/bin/sh\ncase "$*" in *" -xc "*) exec /usr/bin/gcc "$@" ;; esac\n'})
    write_files(tmp_path, {"cell.json": '{"hip": false}'})
    programs, family = tmp_path / "rocm/bin", Family(targets=("gfx942",))
    job = SimpleNamespace(
        lock=SimpleNamespace(build=Build()),
        workspace=SimpleNamespace(cache=tmp_path),
        recipe=SimpleNamespace(host_flags=(), device_flags=()),
        cpu_flags=(),
        family=family,
        toolchain=family.toolchain,
        project=Project("audio"),
    )
    host = HostCompiler(programs / "g++", "g++", "h")
    tools = SimpleNamespace(
        sdk=SimpleNamespace(home=programs.parent), host=host, python=SimpleNamespace(torch=None), variables=lambda _: {}
    )
    env = cmake_environment(Launcher(job, tools, tmp_path, CompilerCache(), 2, {"host": "h", "device": "d"}))
    calls = [
        ("host", env["CXX"], "by_torch.cpp"),
        ("device", env["PYTORCH_NVCC"], "by_torch.hip"),
        ("host", env["CMAKE_CXX_COMPILER_LAUNCHER"], env["CXX"], "by_cmake.cpp"),
        ("device", env["CMAKE_HIP_COMPILER_LAUNCHER"], programs / "clang++", "--offload-arch=gfx942", "as_hip.cpp"),
    ]
    for _, *command in calls:
        subprocess.run([*command, "-c"], env=env, check=True)
    seen = [(file["role"], file["source"]) for file in compiled_files(tmp_path)]
    assert seen == [(call[0], call[-1]) for call in calls]
