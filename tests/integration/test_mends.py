"""The mends in a finished wheel, under a real torch on the CPU: the 2021 classes, and kernels with known faults."""

import json
import re
import shutil
import subprocess
from fnmatch import filter as matching
from pathlib import Path

import pytest

from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.projects.apex.runtime import read_mends
from apex_wheels.projects.apex.standalone import runtime
from apex_wheels.projects.base import UnpackedWheel
from apex_wheels.system.interpreters import Torch
from apex_wheels.toolchains import toolchain_of
from tests.integration.test_smoke_references import FILES, python  # noqa: F401
from tests.support.world import write_files
from tools.mirror.origins import unpack_apex

FAULTY = Path(__file__).parents[1] / "support/faulty_apex"
MENDS = [mend for mend in read_mends() if not mend.name.startswith("_")]
OPS = sorted({module for mend in MENDS for module in mend.modules if "." not in module})
# An op's library cannot load here, so its package puts the CPU's kernels in its place.
LOADER = """
import sys, _apex_runtime, kernels
sys.modules[__name__] = library = kernels.load(__name__)
_apex_runtime.mend(library.__name__, library)
"""
LIST_CHECKS = """
import json, sys
from unittest import mock
sys.path.insert(0, sys.argv[1])
sys.modules |= dict.fromkeys(["apex", "apex.optimizers", "apex.normalization", *sys.argv[2:]], mock.Mock())
from checks import suite
types = ["float32", "float16", "bfloat16"]
session = mock.Mock(prebuilt=sys.argv[2:], seed="", device="cpu")
session.spec = {"adam_dtypes": types, "norm_dtypes": types, "rms_norm": True}
suite.run(session)
print(json.dumps(["{}: {}".format(*call.args) for call in session.check.call_args_list]))
"""


def run_programs(interpreter, site, *, mends):
    unpack_apex(site)
    shutil.copytree(FAULTY, site, dirs_exist_ok=True)
    shutil.copyfile(FILES / "cpu_kernels/amp_C.py", site / "right_amp_C.py")
    (site / "fused_adam.py").replace(site / "apex/optimizers/fused_adam.py")
    without_amp = {"apex/__init__.py": "", "apex/amp/__init__.py": "def half_function(function): return function"}
    write_files(site, without_amp | {f"{op}.so": "" for op in OPS})
    torch = Torch(folder=site, version="2.9.1+rocm7.2", hip="7.2", rocm=None, cuda=None, git_version=None)
    wheel = UnpackedWheel(site, True, toolchain_of("gfx942"), ["gfx942"], torch, 17, OPS, [], mends=mends)
    listed = DEFAULT_PROJECT.finish_wheel(wheel)
    write_files(site, {f"{op}/__init__.py": LOADER for op in OPS})
    return listed, json.loads(subprocess.check_output([interpreter, "-B", "-Wignore", site / "programs.py"]))


@pytest.fixture(scope="module")
def mended(python, tmp_path_factory):  # noqa: F811
    return run_programs(python, tmp_path_factory.mktemp("mended"), mends=True)


@pytest.fixture(scope="module")
def unmended(python, tmp_path_factory):  # noqa: F811
    return run_programs(python, tmp_path_factory.mktemp("unmended"), mends=False)


@pytest.mark.parametrize("name", [mend.name for mend in MENDS])
def test_a_mend_is_listed_and_makes_right_what_is_wrong_without_it(mended, unmended, name):
    (listed, outcomes), (none_listed, faults) = mended, unmended
    assert listed[name].endswith(".") and not none_listed
    programs = [program for program in outcomes if program.partition("__")[0] == name]
    assert programs, "add one to programs.py"
    for program in programs:
        assert outcomes[program] == "right", outcomes[program]
        assert faults[program].startswith("Traceback"), program


def test_a_usual_step_keeps_its_bits_and_its_memory_is_not_held(mended, unmended):
    for program in (
        "state_is_freed",
        "identities",
        "a_compiled_step",
        "a_lazy_layer",
        "a_source_that_casts_for_itself",
    ):
        assert mended[1][f"usual__{program}"] == "right"
    assert mended[1]["usual__bits"] == unmended[1]["usual__bits"]
    assert len(mended[1]["usual__bits"]) == 64


def test_each_mend_names_checks_that_the_gate_runs_and_is_in_the_manual(python):  # noqa: F811
    command = [python, "-B", "-c", LIST_CHECKS, DEFAULT_PROJECT.checks.parent, *OPS]
    titles = json.loads(subprocess.check_output(command))
    manual = (Path(__file__).parents[2] / "docs/reference/mends.md").read_text()
    for mend in MENDS:
        text = (Path(runtime.__file__).with_name("mends") / f"{mend.name}.py").read_text()
        patterns = re.findall(r'"([^"]+)"', text.split('"""')[1].partition("Check")[2])
        assert patterns and all(matching(titles, pattern) for pattern in patterns), mend.name
        assert f"`{mend.name}`" in manual
