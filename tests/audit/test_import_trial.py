"""Which failures of an import are the wheel's, and which are this machine's."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from apex_wheels.audit.gpu_checks import plain_name
from apex_wheels.audit.import_trial import Trial
from apex_wheels.binary.libraries import host_libraries
from apex_wheels.package.loadable import import_torch_first
from tests.support.world import write_files

TORCH = {
    "torch/__init__.py": "from . import cuda\n",
    "torch/cuda/__init__.py": "def init():\n    raise RuntimeError('nothing here')\n",
}
NEEDS_TORCH_FIRST = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native(void) {
  if (PyDict_GetItemString(PyImport_GetModuleDict(), "torch")) return PyModule_Create(&definition);
  return PyErr_Format(PyExc_ImportError, "libc10.so: cannot open shared object file");
}
"""


def module(source):
    with tempfile.NamedTemporaryFile() as library:
        command = ["gcc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-", "-o", library.name]
        subprocess.run(command, input=source, text=True, check=True)
        return Path(library.name).read_bytes()


def try_import(folder, files):
    site = folder / "site"
    write_files(site, files)
    write_files(folder / "others", TORCH | {"libhipblas.so.3": ""})
    names = [path.relative_to(site).as_posix() for path in site.rglob("*.*")]
    report = SimpleNamespace(
        wheel="sample-1.0-py3-none-any.whl",
        size=SimpleNamespace(files=[SimpleNamespace(path=name) for name in names]),
        libraries=[SimpleNamespace(path=name, symbols="resolved") for name in names if name.endswith(".so")],
        needed={},
        jit_ops=(),
    )
    trial = Trial(report, site, Path(sys.executable), {}, [folder / "others"], folder / "log")
    return trial.run([folder / "others"])


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("open(__path__[0] + '/table.json')", "at sample/__init__.py:1: FileNotFoundError"),
        ("open(__path__[0] + '/ops/triton/driver.json')", "FileNotFoundError"),
        ("import pytest", "No requirement of the wheel brings it"),  # though the Python that runs it has pytest
        ("try:\n    from . import gone\nexcept ImportError:\n    raise RuntimeError('no GPU')", "name 'gone'"),
        ("import torch\ntorch.newer_function()", "AttributeError"),
        ("import torch\ntorch.cuda.init(device_type='cuda')", "TypeError"),
        ("DEFAULT = CONFIGS['GPU']", "NameError"),
        ("import os\nos.abort()", "ends the process"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import torch\nraise ImportError('libhipblas.so.3: cannot open shared object file')", "does not load it"),
        ("import torch\nraise ImportError('libmine.so: cannot open shared object file')", "libmine.so"),
        ("raise ImportError('libc10.so: cannot open shared object file')", "must import torch before"),
    ],
)
def test_a_fault_of_the_wheel_is_a_problem(tmp_path, code, problem):
    assert problem in try_import(tmp_path, {"sample/__init__.py": code}).problem


@pytest.mark.parametrize(
    "code",
    [
        "import torch\ntorch.cuda.init()",
        "assert False, 'This package needs a GPU'",
        "import torch\nraise ImportError('libcuda.so.1: cannot open shared object file')",
    ],
)
def test_what_this_machine_lacks_is_not_checked(tmp_path, code):
    outcome = try_import(tmp_path, {"sample/__init__.py": code})
    assert outcome.not_checked and not (outcome.problem or outcome.imported)


def test_a_package_that_imports_nothing_needs_one_module_that_imports(tmp_path):
    files = {"sample/__init__.py": "", "sample/ops.py": "import einops", "sample/__main__.py": "1 / 0"}
    assert try_import(tmp_path, files).missing_package == "einops"
    assert try_import(tmp_path, {"sample/plain.py": ""}).imported == ("sample",)


def test_a_stray_package_is_not_imported(tmp_path):
    files = {"other/__init__.py": "", "single.py": "", "tests/__init__.py": "import pytest"}
    assert try_import(tmp_path, files).imported == ("other", "single")


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"sample/__init__.py": '"""Text."""\nfrom __future__ import annotations\nif True: import os, native\n'},
        {"sample/__init__.py": "from . import ops\nimport torch\n", "sample/ops.py": "é = 1; from native import *\r\n"},
    ],
)
def test_a_wheel_that_leaves_torch_to_its_users_is_mended(tmp_path, files):
    files = files | {"native.so": module(NEEDS_TORCH_FIRST)}
    assert "must import torch before" in try_import(tmp_path, files).problem
    import_torch_first(tmp_path / "site", list(host_libraries(tmp_path / "site")))
    assert "native" in try_import(tmp_path, {}).imported


def test_a_library_that_changes_the_floating_point_mode_is_refused(tmp_path):
    flush = "\n__attribute__((constructor)) static void flush(void) { __builtin_ia32_ldmxcsr(0x9fc0); }\n"
    files = {"sample/__init__.py": "import torch, native", "native.so": module(NEEDS_TORCH_FIRST + flush)}
    assert "flush subnormal" in try_import(tmp_path, files).problem


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z5twicePf", "twice"),
        ("_ZL4fill5Shape", "fill"),
        ("_ZN12_GLOBAL__N_13opsL3addIfEEvPT_", "ops::add"),
        ("_ZNK2at10TensorBase14const_data_ptrIfLi0EEEPKT_v", "at::TensorBase::const_data_ptr"),
        ("in_c", "in_c"),
    ],
)
def test_names_are_shown_as_they_were_written(symbol, name):
    assert plain_name(symbol) == name
