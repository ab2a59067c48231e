"""The real hipcc, against the mirror."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from apex_wheels.system.uv import uv_program
from tests.integration.conftest import REAL_CACHE
from tests.support.oldest_system import lacking_on_oldest_system, libraries_of
from tests.support.world import CELL, PYTHON, REPOSITORY, commit, git, write_files
from tools.mirror.jit_tree import OPS, write_jit_tree
from tools.mirror.rehearse import rehearse, targets_by_llvm

OP_NAMES = {op.name for op in OPS}
FUSED = ("amp_C", "fused_layer_norm_cuda")


def test_the_rehearsal_and_the_installed_command_give_the_same_wheel(mirror):
    assert "no kernel ran" in rehearse(mirror.root / "rehearsal")
    (rehearsed,) = (mirror.root / "rehearsal" / "downloaded").iterdir()
    assert targets_by_llvm(rehearsed) == {name: {"gfx942"} for name in FUSED}
    assert rehearsed.name.endswith("-manylinux_2_28_x86_64.whl")
    (manifest,) = mirror.root.glob("rehearsal/dist/*/manifest.json")
    torch = json.loads(manifest.read_text())["versions"]["torch"]
    for library in libraries_of(rehearsed, mirror.root / "unpacked"):
        assert lacking_on_oldest_system(library, REAL_CACHE, torch) == []

    tracked = git(REPOSITORY, "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    origin = mirror.root / "origin"
    tool_commit = commit(
        origin, {name: (REPOSITORY / name).read_bytes() for name in tracked if (REPOSITORY / name).is_file()}
    )
    env = {name: value for name, value in mirror.env.items() if name != "PYTHONPATH"}
    subprocess.run([uv_program(), "build", "--wheel", "--out-dir", mirror.root, origin], env=env, check=True)
    (built,) = mirror.root.glob("apex_wheels-*.whl")
    assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(built).namelist()} == {"apex_wheels"}
    for name, requirement, known_commit in (("wheel", built, None), ("git", f"git+{origin.as_uri()}", tool_commit)):
        venv, home = mirror.root / f"venv-{name}", mirror.root / f"home of {name}"
        home.mkdir()
        subprocess.run([uv_program(), "venv", "--python", sys.executable, venv], check=True)
        subprocess.run([uv_program(), "pip", "install", "--python", venv, requirement], env=env, check=True)
        subprocess.run([venv / "bin" / "apex-wheels", "build"], cwd=home, env=env, check=True)
        (wheel,) = home.glob(f".work/dist/{CELL}/*.whl")
        assert (wheel.name, wheel.read_bytes()) == (rehearsed.name, rehearsed.read_bytes())
        manifest = json.loads(wheel.with_name("manifest.json").read_text())
        assert manifest["sources"]["apex-wheels"]["commit"] == known_commit


@pytest.fixture
def jit(mirror):
    """A JIT-style tree around ROCm/apex's own setup.py, on a machine whose rocminfo reports another GPU."""
    if not os.environ.get("APEX_SETUP_PY"):
        pytest.skip("This test lacks its input: set APEX_SETUP_PY to the setup.py of ROCm/apex's master.")
    setup_py = Path(os.environ["APEX_SETUP_PY"])
    tree = mirror.root / "jit"
    write_jit_tree(tree, setup_py)
    write_files(mirror.root, {"bin/rocminfo": "#!/bin/sh\necho '  Name: gfx1030'; echo '  Wavefront Size: 32(0x20)'\n"})
    mirror.env["PATH"] = f"{mirror.root / 'bin'}:{mirror.env['PATH']}"
    mirror.env["APEX_BUILD_CUDA_OPS"] = "0"  # upstream would take this for "all"
    config = Path(mirror.env.pop("APEX_WHEELS_CONFIG")).read_text()
    (mirror.home / "apex-wheels.toml").write_text(config.replace('series = ["apex-2021"]', ""))
    mirror.build = lambda *flags, **options: mirror.run("build", "--source-dir", tree, *flags, **options)
    return mirror


def test_the_jit_style_prebuilds_the_fused_ops_for_the_family_and_not_the_host(jit):
    jit.build()
    default = [*FUSED, "fused_rotary_positional_embedding"]  # the tree has none of Megatron's other ops
    assert targets_by_llvm(jit.wheel()) == {name: {"gfx942"} for name in default}
    ops = jit.manifest()["ops"]
    assert (ops["style"], ops["prebuilt"], ops["jit"]) == ("jit", default, sorted(OP_NAMES - set(default)))


def test_all_but_some_ops_for_a_family_of_both_wavefront_sizes(jit):
    with (jit.home / "apex-wheels.toml").open("a") as config:
        config.write('\n[families.mixed]\ntargets = ["gfx942", "gfx1201"]\n')
    jit.build("--gfx", "mixed", "--ops", "all", "--skip-ops", "mlp_cuda")
    wheel = jit.wheel(f"{PYTHON}-release2.9-mixed")
    both = {"gfx942", "gfx1201"}
    assert targets_by_llvm(wheel) == {name: set() if name == "apex_C" else both for name in OP_NAMES - {"mlp_cuda"}}


def test_a_jit_only_wheel_says_so(jit):
    jit.build("--ops", "jit")
    version = jit.manifest()["wheel"]["version"]
    assert ".jit." in version and targets_by_llvm(jit.wheel()) == {}
    assert b"Summary: JIT-only" in zipfile.ZipFile(jit.wheel()).read(f"apex-{version}.dist-info/METADATA")


@pytest.mark.parametrize("tool", ["ccache", "sccache"])
def test_the_caches_see_a_line_that_only_the_real_device_pass_reads_and_hit_across_folders(jit, tool):
    with (jit.home / "apex-wheels.toml").open("a") as config:
        config.write(f'\n[compiler]\ncache = "{tool}"\n')
    tree = jit.root / "jit"
    kernel = tree / "csrc" / "kernels" / "relu.cu"
    includes = '#include <rocprim/intrinsics/arch.hpp>\n#include "value.h"'  # the first has `__FILE__` in an assert
    kernel.write_text(f"{kernel.read_text()}\n{includes}\n__global__ void put(float* x) {{ *x = VALUE; }}\n")
    libraries = []
    for value, work in ((1, ".work"), (2, ".work"), (1, "elsewhere")):
        header = f"#ifdef __HIP_DEVICE_COMPILE__\n#define VALUE {value}\n#else\n#define VALUE 0\n#endif\n"
        kernel.with_name("value.h").write_text(header)
        jit.build("--ops", "mlp_cuda", env={"APEX_WHEELS_WORKDIR": work})
        with zipfile.ZipFile(jit.wheel(work=work)) as wheel:
            libraries.append(wheel.read(next(name for name in wheel.namelist() if name.endswith(".so"))))
    assert libraries[0] == libraries[2] != libraries[1]
    cache = jit.manifest(work="elsewhere")["cache"]
    assert (cache["device_misses"], cache["uncached"]) == (0, 0) and cache["device_hits"] > 0
