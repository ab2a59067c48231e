"""Recipes on real sources: PyTorch's own hipify, DeepSpeed with the real hipcc, and ROCm's own FindHIP."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.stack import Stack, cmake_lists
from tests.support.world import CELL, commit, write_files
from tools.mirror import debian
from tools.mirror.build import DEFAULT_ROOT
from tools.mirror.cache import cache_dir
from tools.mirror.origins import git, write_origin

PYTORCH = ("pytorch", "trixie", "099a9601bc40d67656e75735c44abedb0fbe92d08817852ab7472eebb7e6ddff")
WITH_FIND_HIP = """\
list(APPEND CMAKE_MODULE_PATH $ENV{ROCM_PATH}/lib/cmake/hip)
set(HIP_ROOT_DIR $ENV{ROCM_PATH})
find_package(HIP REQUIRED MODULE)
list(TRANSFORM TARGETS PREPEND --offload-arch=)
set(HIP_HIPCC_FLAGS ${TARGETS} -fPIC)
set_source_files_properties(aten/kernel.hip PROPERTIES HIP_SOURCE_PROPERTY_FORMAT 1)
hip_prepare_target_commands(torch_hip OBJ objects sources aten/kernel.hip SHARED)
add_library(torch_hip SHARED ${objects})
set_target_properties(torch_hip PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(torch_hip $ENV{ROCM_PATH}/lib/libamdhip64.so)
"""


def unpack(archive, tree):
    subprocess.run(["tar", "-xf", archive, "--no-same-owner", "--strip-components=1", "-C", tree], check=True)


def origin_of(archive, branch, digest):
    return write_origin(
        cache_dir() / f"origin-{digest[:16]}.git", (branch,), lambda tree: unpack(archive, tree), digest
    )


def test_pytorch_is_converted_as_its_script_does_by_hand(world, tmp_path):
    archive = debian.source_archive(*PYTORCH)
    world.configure("projects.pytorch", origin=origin_of(archive, "release/2.9", PYTORCH[2]).as_uri())
    world.configure("indexes.per-family", url=(tmp_path / "no-index").as_uri())
    added = "aten/src/ATen/native/cuda/Added.cu"
    patch = f"--- /dev/null\n+++ b/{added}\n@@ -0,0 +1 @@\n+void added() {{ cudaDeviceSynchronize(); }}\n"
    write_files(world.home, {"patches/pytorch/0001-add.patch": patch})
    prepared = world.json("hipify", "--project", "torch")["pytorch"]
    tree, by_hand = Path(prepared["path"]), tmp_path / "by-hand"

    by_hand.mkdir()
    unpack(archive, by_hand)
    subprocess.run(["find", by_hand, "-type", "d", "-empty", "-delete"], check=True)  # the origin, being git, has none
    subprocess.run(["git", "apply", "-"], input=patch.encode(), cwd=by_hand, check=True)
    subprocess.run([sys.executable, "-B", "tools/amd_build/build_amd.py"], cwd=by_hand, check=True, capture_output=True)
    compared = subprocess.run(["diff", "-rq", "--no-dereference", "--exclude=.git", tree, by_hand], capture_output=True)
    assert (compared.returncode, compared.stdout) == (0, b"")
    assert "hipDeviceSynchronize" in (tree / added.replace("cuda", "hip").replace(".cu", ".hip")).read_text()

    assert git(tree, "rev-parse", "HEAD~2") == prepared["commit"]
    assert git(tree, "diff", "--name-only", "HEAD~2", "HEAD~") == added
    kinds = [line[0] for line in git(tree, "diff", "--name-status", "--no-renames", "HEAD~", "HEAD").splitlines()]
    assert (kinds.count("M"), kinds.count("A")) == (96, 594)


def test_the_deepspeed_recipe_is_built_audited_and_staged(mirror):
    (built,) = mirror.json("build", "--project", "deepspeed", "--gfx", "gfx94X-dcgpu")
    wheel = Path(built["wheel"])
    audit = json.loads(wheel.with_name("audit.json").read_text())
    (library,) = audit["libraries"]
    assert library["path"].startswith("deepspeed/ops/adam/fused_adam_op.") and library["targets"] == ["gfx942"]
    assert "deepspeed" in audit["imported"], audit["not_checked"]
    declared = {}
    exec(zipfile.ZipFile(wheel).read("deepspeed/git_version_info_installed.py"), declared)
    assert declared["version"] == wheel.name.split("-")[1]
    assert [name for name, prebuilt in declared["installed_ops"].items() if prebuilt] == ["fused_adam"]

    mirror.run("publish", "--dev", code=3)
    mirror.run("publish", "--dev", "--staging")
    staging = mirror.home / ".work/index/dev/v2-staging/gfx94X-dcgpu"
    assert (staging / wheel.name).is_file() and "deepspeed-0.19.8" in (staging / "deepspeed/index.html").read_text()


def test_device_code_under_rocms_findhip_goes_through_the_cache(mirror):
    stack = Stack(mirror)
    kernel = "#include <hip/hip_runtime.h>\n__global__ void fill(int* out) { *out = 7; }\n"
    commit(mirror.pytorch, {"CMakeLists.txt": cmake_lists(WITH_FIND_HIP), "aten/kernel.cu": kernel})
    del mirror.env["APEX_WHEELS_CONFIG"]
    mirror.configure("compiler", cache="ccache")
    mirror.configure("projects.pytorch", triton_origin="")
    path = f"{Path(sys.executable).parent}:{mirror.env['PATH']}"
    env = {"ROCM_HOME": DEFAULT_ROOT / "rocm", "PATH": path, "CCACHE_DIR": mirror.root / "ccache"}
    for work, outcome in (("first", "device_misses"), ("second", "device_hits")):
        mirror.run("build", "--project", "torch", "--installed", env=env | {"APEX_WHEELS_WORKDIR": work})
        assert stack.manifest("pytorch", work)["cache"][outcome] == 1
    assert json.loads((mirror.result(CELL, work) / "pytorch/audit.json").read_text())["targets"] == ["gfx942"]
