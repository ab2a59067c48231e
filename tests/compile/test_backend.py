"""Habits of projects' build scripts, in the small world."""

import json

import pytest

from apex_wheels.compile.progress import progress
from tests.support.world import SETUP_PY, write_files

NEEDS_NO_AVX = "#if defined(__AVX__) || defined(__BMI2__) || defined(__SSE4_2__)\n#error too new\n#endif\n"


def appended(world, name, text):
    return {name: (world.apex / name).read_text() + text}


@pytest.mark.slow
def test_no_route_gets_a_flag_for_a_newer_cpu_to_the_compiler(world):
    more = (
        'flags["cxx"] += ["-mavx512f", "@" + os.path.abspath("flags.rsp")]; flags["nvcc"] += ["-Xarch_host", "-mavx"]'
    )
    files = {"setup.py": SETUP_PY.replace("# more", more), "flags.rsp": "-Wp,-msse4.2"}
    world.push(files | appended(world, "csrc/amp_C.cpp", NEEDS_NO_AVX) | appended(world, "csrc/norm.cu", NEEDS_NO_AVX))
    world.configure("projects.apex.env", CFLAGS="-mbmi2", HIPCC_COMPILE_FLAGS_APPEND="-march=haswell")
    assert "left out -march=haswell -mavx -mavx512f -mbmi2 -msse4.2, with which" in world.run("build").said

    world.configure("projects.apex", cpu_flags=["-mavx512*"])
    assert "#error too new" in world.run("build", code=1).said
    world.configure("build", device_flags=["-Xarch_host", "-march=native"])
    assert "With -march=native from the settings" in world.run("build", code=2).said


@pytest.mark.slow
def test_plain_setuptools_compiles_c_through_the_launcher_too(world):
    plain = 'from setuptools import Extension, setup\nsetup(name="apex", ext_modules=[Extension("c", ["c.c"], {})])\n'
    source = f"{NEEDS_NO_AVX}int class;\n#error read as C\n"
    world.push({"setup.py": plain.format('extra_compile_args=["-mavx2"]'), "c.c": source})
    world.configure("projects.apex", ops=[], build_options=[], gpu_libraries=[])
    said = world.run("build", code=1).said
    assert "left out -mavx2" in said
    errors = [line for line in (world.result() / "logs/compile.log").read_text().splitlines() if ": error" in line]
    assert errors and all("read as C" in line for line in errors)


@pytest.mark.slow
def test_an_in_tree_backend_runs_with_its_own_modules_and_its_probes_stay_out_of_the_home_folder(world):
    backend = """\
import os, pathlib
from setuptools import build_meta

# The driver and the launcher have modules of these names too.
from dependencies import OWN
from files import OWN

class Hooks:
    class inner:
        def build_wheel(*arguments):
            # Where torch.utils.cpp_extension.load builds.
            folder = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.expanduser("~/.cache/torch_extensions")
            pathlib.Path(folder, "probe").mkdir(parents=True)
            return build_meta.build_wheel(*arguments)
"""
    system = '[build-system]\nrequires = []\nbuild-backend = "own:Hooks.inner"\nbackend-path = ["{}"]\n'
    modules = dict.fromkeys(("dependencies.py", "files.py"), "OWN = True\n")
    world.push({"pyproject.toml": system.format("tools/packaging"), "tools/packaging/own.py": backend, **modules})
    user = world.root / "user"
    world.run("build", env={"HOME": user, "TORCH_EXTENSIONS_DIR": user / "named"})
    assert not list(user.rglob("probe"))
    world.push({"pyproject.toml": system.format("../outside")})
    assert "folders inside the tree" in world.run("build", code=1).said


@pytest.mark.slow
def test_progress_names_what_is_running_before_any_file_is_done(world):
    world.configure("compiler", jobs=1)
    world.configure("projects.apex", ops=["fused_layer_norm_cuda"])
    world.push({"csrc/norm.cu": "// stub: sleep 60\n"})
    build = world.start("build", "--skip-ops", "amp_C")
    try:
        line = next(line for line in build.stderr if "compiling" in line)
    finally:
        build.terminate()
        build.communicate()
    assert "0 of 1 files, compiling norm.hip (" in line


def test_progress_counts_no_failed_file_and_names_a_shared_header_once(tmp_path):
    assert progress(tmp_path) == "running the project's build script"
    journal = "".join(json.dumps({"code": code}) + "\n" for code in (0, 1))
    notes = {f"running/{number}": "torch's headers for device code" for number in (1, 2)}
    write_files(tmp_path, {"plan.json": '{"files": 14}', "compiled.jsonl": journal, **notes})
    assert progress(tmp_path).startswith("1 of 14 files, compiling torch's headers for device code (")
    assert progress(tmp_path).count("headers") == 1
