"""What a user meets after `pip install`: real extension modules and Python's own imports, with a stand-in for torch."""

import functools
import json
import os
import shutil
import subprocess
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.projects.base import UnpackedWheel, shipped_source
from apex_wheels.system.interpreters import Torch
from apex_wheels.toolchains import toolchain_of
from tests.support import binaries
from tests.support.world import write_files
from tests.support.world_index import FILES, ROCM_SDK, sdk_files
from tools.mirror.jit_tree import OPS, write_jit_tree

TORCH = "2.9.1+rocm7.2.4"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
MODULE = """
#include <Python.h>
int c10_answer(void);
static PyObject* launch(PyObject* module, PyObject* nothing) { return PyLong_FromLong(ANSWER); }
static PyMethodDef methods[] = {{"launch", launch, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "amp_C", 0, -1, methods};
PyMODINIT_FUNC PyInit_amp_C(void) { return PyModule_Create(&module); }
"""
# As apex.multi_tensor_apply does.
SWALLOWING = "try:\n    import amp_C\nexcept ImportError:\n    pass\n"
USE = "import amp_C, torch; launch = amp_C.launch; torch.cuda.init(); print(launch())"
BY_BUILDER = "from apex.op_builder import AmpCBuilder; print(AmpCBuilder().load().launch())"
COMPILE = """
import json, os, torch
before = dict(os.environ)
import mlp_cuda
assert mlp_cuda.launch and dict(os.environ) == before and not torch.cuda.is_initialized()
print(json.dumps(torch.utils.cpp_extension.calls))
"""
UNPACK_WITHOUT_A_LOCK = """
import os, time
os.chdir(os.path.dirname(os.path.dirname(__file__)))
if os.path.exists("packed"):
    time.sleep(0.5)
    os.rename("packed", "_rocm_sdk_devel")
"""


@functools.cache
def library(answer="42"):
    return binaries.library(MODULE, module=None, flags=[f"-I{sysconfig.get_path('include')}", f"-DANSWER={answer}"])


class User:
    """An environment that is not activated, and has neither setuptools nor an SDK."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "env", symlinks=True)
        self.site = next(root.glob("env/lib/*/site-packages"))
        self.install_torch()

    def install_torch(self, version=TORCH, hip="7.2.53211", cuda=None):
        self.torch = Torch(folder=self.site, version=version, hip=hip, rocm=None, cuda=cuda, git_version=None)
        least = 202002 if version.startswith("2.14") else 201703
        files = {
            "torch/__init__.py": (FILES / "user_torch.py").read_text(),
            "torch/version.py": f"__version__, hip, cuda = {version!r}, {hip!r}, {cuda!r}",
            "torch/utils/cpp_extension.py": (FILES / "user_cpp_extension.py").read_text(),
            "torch/all.h": f"#if __cplusplus < {least}\n#error a later C++ is required\n#endif\n",
        }
        write_files(self.site, files)

    def install_apex(self, style, targets=("gfx942",), *, finished=True, answer="42", standard=17):
        if style == "classic":
            write_files(self.site, {"apex/__init__.py": SWALLOWING, f"amp_C{SUFFIX}": library(answer)})
        else:
            tree = self.root / "tree"
            write_jit_tree(tree, Path(os.devnull))
            for folder, place in (("apex", "apex"), ("compatibility", ".")):
                shutil.copytree(tree / folder, self.site / place, dirs_exist_ok=True)
            installed = {op.name: op.name == "amp_C" for op in OPS}
            info = {"version": "2.9", "hip_version": "7.2", "cuda_version": "0.0"}
            files = {
                f"apex/amp_C{SUFFIX}": library(answer),
                "apex/git_version_info_installed.py": f"installed_ops={installed}\ntorch_info={info}",
                "apex/csrc/kernels/relu.cu": "void relu(float*, int) {}",
            }
            write_files(self.site, files)
        wheel = UnpackedWheel(self.site, True, toolchain_of(targets[0]), targets, self.torch, standard, ["amp_C"], [])
        return DEFAULT_PROJECT.finish_wheel(wheel) if finished else None

    def install_build_tools(self, *, sdk=True):
        files = {"tools.pth": sysconfig.get_path("purelib"), "../../../bin/ninja": "#!/bin/sh\n"}
        write_files(self.site, files | ({"rocm_sdk/__main__.py": ROCM_SDK} | sdk_files() if sdk else {}))

    def run(self, code, *, fails=False, **env):
        env = {"PATH": os.defpath, "TORCH_EXTENSIONS_DIR": str(self.root / "env"), "STUB_GPUS": "gfx942"} | env
        command = [self.root / "env/bin/python", "-B", "-c", code]
        result = subprocess.run(command, env=env, cwd=self.root, capture_output=True, text=True)
        assert bool(result.returncode) == fails, result.stderr
        self.stderr = result.stderr
        return (result.stderr if fails else result.stdout).strip().rpartition("\n")[2]


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


both_styles = pytest.mark.parametrize("style", ["classic", "jit"])


@pytest.mark.slow
def test_upstreams_loader_alone_needs_a_rocm_home_and_fails_on_a_new_torch(user):
    user.install_apex("jit", finished=False)
    user.install_build_tools()
    assert "'NoneType' object has no attribute 'split'" in user.run(USE, fails=True)
    assert user.run(USE, ROCM_HOME="anything") == "42"
    user.install_torch("2.14.0+rocm7.2.4")
    user.run(COMPILE, fails=True, ROCM_HOME="anything", PATH=f"{user.root}/env/bin:{os.defpath}")
    assert "a later C++ is required" in user.stderr


@pytest.mark.parametrize(("style", "code"), [("classic", USE), ("jit", USE), ("jit", BY_BUILDER)])
def test_prebuilt_ops_load_with_no_rocm_home_no_compiler_and_no_distutils(user, style, code):
    user.install_apex(style)
    as_on_python_312 = "import sys; sys.meta_path.insert(0, __import__('no_distutils')); "
    refusal = "def find_spec(name, *_):\n    if name == 'distutils':\n        raise ModuleNotFoundError(name)"
    write_files(user.site, {"no_distutils.py": refusal})
    assert user.run(f"{as_on_python_312}{code}; assert 'distutils' not in sys.modules", PATH="") == "42"
    assert user.stderr == ""


@both_styles
def test_nothing_runs_when_python_starts_and_forked_workers_can_use_the_gpu(user, style):
    user.install_apex(style)
    code = """
import os, sys
assert "_apex_runtime" not in sys.modules
import apex, amp_C, torch
amp_C.launch()
if os.fork() == 0:
    torch.cuda.init()
    print(amp_C.launch())
    sys.exit()
os.wait()
"""
    assert user.run(code) == "42"


@both_styles
@pytest.mark.parametrize(
    ("version", "hip", "answer"),
    [("2.10.0+rocm7.2.4", "7.2.1", "42"), ("2.9.1+rocm7.12", "7.12.1", "42"), ("2.9.0+rocm7.2", "7.2", "c10_answer()")],
)
def test_the_wrong_torch_is_named_with_the_right_wheel(user, style, version, hip, answer):
    user.install_apex(style, answer=answer)
    user.install_torch(version, hip)
    sentence = (
        f"This apex wheel was built for torch {TORCH}, but torch {version} is installed: install the apex wheel for "
        f"torch {version} (`apex-wheels install --from INDEX` picks it), or torch=={TORCH}."
    )
    assert user.run(USE, fails=True) == f"ImportError: {sentence}"
    if style == "jit":
        assert user.run("import apex.amp_C", fails=True) == f"ImportError: {sentence}"
    user.run("import apex")
    assert user.stderr == ("" if style == "jit" else f"{sentence}\n"), "apex swallows the error, so it is also shown"


def test_a_torch_for_the_cpu_has_no_wheel_and_another_build_of_the_release_is_tried(user):
    user.install_apex("classic")
    user.install_torch("2.9.1+cpu", None)
    assert user.run(USE, fails=True).endswith(f"torch 2.9.1+cpu is installed: install torch=={TORCH}.")
    user.install_torch("2.9.1+rocm7.2.5")
    assert user.run(USE) == "42" and user.stderr.count("was built for torch") == 1


@both_styles
def test_a_gpu_without_code_is_named_at_the_first_kernel_and_no_other_machine_is_refused(user, style):
    user.install_apex(style, ["gfx942:xnack-", "gfx950"])
    assert user.run(USE, fails=True, STUB_GPUS="gfx1100 gfx1100") == (
        "RuntimeError: This apex wheel has GPU code only for gfx942, gfx950, but this machine has gfx1100: "
        f"install the apex wheel for gfx1100 and torch {TORCH} (`apex-wheels install --from INDEX` picks it)."
    )
    assert user.run(USE, STUB_GPUS="gfx1036 gfx942") == "42"
    assert user.run(USE, STUB_GPUS="gfx90a", HSA_OVERRIDE_GFX_VERSION="9.4.2") == "42"
    for gpus in ("", "gfx1100"):
        assert user.run("import apex, amp_C; print(amp_C.launch())", STUB_GPUS=gpus) == "42", "work on the CPU"


def test_nvidias_code_runs_on_later_chips_of_its_generation(user):
    user.install_torch("2.11.0", None, "13.0")
    user.install_apex("classic", ["sm_80"])
    user.install_torch("2.11.0+cu130", None, "13.0")  # PyPI's torch calls itself so
    assert user.run(USE, STUB_GPUS="sm_86") == "42" and user.stderr == ""
    assert "this machine has sm_90" in user.run(USE, fails=True, STUB_GPUS="sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(("version", "standard"), [(TORCH, 17), ("2.14.0+rocm7.2.4", 20)])
def test_a_jit_op_compiles_with_torchs_standard_the_pip_sdk_and_the_wheels_targets(user, version, standard):
    user.install_torch(version)
    user.install_apex("jit", standard=standard)
    user.install_build_tools()
    write_files(user.root, {"bin/rocminfo": "#!/bin/sh\necho 'Name: gfx1036'; echo 'Wavefront Size: 32'\n"})
    # An earlier release's workaround must do no harm.
    (call,) = json.loads(user.run(COMPILE, ROCM_HOME="/tmp", PATH=f"{user.root}/bin:{os.defpath}"))
    assert (call["sdk"], call["targets"]) == (str(user.site / "_rocm_sdk_devel"), "gfx942")
    assert f"-std=c++{standard}" in call["device"] and "-DROCM_WAVEFRONT_SIZE=64" in call["host"]


@pytest.mark.slow
def test_a_jit_op_compiles_after_torch_and_the_builder_have_concluded_that_there_is_no_sdk(user):
    user.install_apex("jit")
    user.install_build_tools()
    (call,) = json.loads(
        user.run(f"import apex.op_builder as ops; assert not ops.MlpBuilder.is_rocm_pytorch(){COMPILE}")
    )
    assert call["sdk"] == str(user.site / "_rocm_sdk_devel") and "-D__HIP_PLATFORM_AMD__=1" in call["host"]


@pytest.mark.slow
def test_a_jit_op_follows_the_users_targets_and_otherwise_checks_the_gpu(user):
    user.install_apex("jit")
    user.install_build_tools()
    use = "import mlp_cuda, torch; torch.cuda.init(); mlp_cuda.launch(0, 0); print(torch.utils.cpp_extension.calls)"
    assert "this machine has gfx1100" in user.run(use, fails=True, STUB_GPUS="gfx1100")
    said = user.run(use, STUB_GPUS="gfx1100", PYTORCH_ROCM_ARCH="gfx1100")
    assert "'targets': 'gfx1100'" in said and "WAVEFRONT_SIZE=32" in said


def test_a_jit_op_says_what_it_needs(user):
    user.install_apex("jit")
    sentence = f"This apex wheel compiles mlp_cuda on first use, which needs {DEFAULT_PROJECT.jit_needs}."
    assert user.run(COMPILE, fails=True).endswith(sentence)
    user.install_build_tools()
    assert user.run(COMPILE, fails=True, CXX="absent++").endswith(sentence)


@pytest.mark.slow
def test_a_probe_for_an_op_that_cannot_be_compiled_fails_at_the_import(user):
    user.install_apex("jit")
    own_probe = "try:\n    import mlp_cuda\nexcept ImportError:\n    mlp_cuda = None\n"
    write_files(user.site, {"apex/__init__.py": "from . import a, b", "apex/a.py": own_probe})
    write_files(user.site, {"apex/b.py": "import apex_C"})  # `import apex` cannot do without this one
    assert user.run("import apex, amp_C; print(apex.a.mlp_cuda, amp_C.launch())") == "None 42"
    for code in ("import mlp_cuda", "import apex, mlp_cuda", "import apex_C", "import apex; apex.b.apex_C.launch"):
        assert "on first use, which needs" in user.run(code, fails=True)
    user.install_build_tools()
    assert user.run("import mlp_cuda, sys; print('torch.utils.cpp_extension' in sys.modules)") == "False"


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["no hipBLAS", "another release"])
def test_an_sdk_that_cannot_serve_this_torch_is_passed_over(user, flaw):
    user.install_apex("jit")
    user.install_build_tools(sdk=False)
    version = "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR {}\n#define HIP_VERSION_PATCH 1\n"
    header = {"other/include/hip/hip_version.h": version.format(2 if flaw == "no hipBLAS" else 12)}
    write_files(user.root, sdk_files(prefix="other/") | header)
    if flaw == "no hipBLAS":
        (user.root / "other/include/hipblas/hipblas.h").unlink()
    home = str(user.root / "other")
    assert "which needs" in user.run("import mlp_cuda", fails=True, ROCM_HOME=home)
    user.install_build_tools()
    write_files(user.site, {"_rocm_sdk_devel/include/hip/hip_version.h": version.format(2)})
    assert json.loads(user.run(COMPILE, ROCM_HOME=home))[0]["sdk"] == str(user.site / "_rocm_sdk_devel")


@pytest.mark.slow
def test_ranks_that_start_together_unpack_pips_sdk_once(user):
    user.install_apex("jit")
    user.install_build_tools()
    (user.site / "_rocm_sdk_devel").rename(user.site / "packed")
    write_files(user.site, {"rocm_sdk/__main__.py": UNPACK_WITHOUT_A_LOCK + ROCM_SDK})
    find = "from _apex_runtime import sdk; print(sdk.find('7.2'))"
    with ThreadPoolExecutor(4) as ranks:
        assert set(ranks.map(user.run, [find] * 4)) == {str(user.site / "_rocm_sdk_devel")}


@pytest.mark.slow
def test_a_builders_own_targets_do_not_replace_the_wheels(user):
    user.install_apex("jit")
    user.install_build_tools()
    as_swiglu = "import apex.op_builder as ops; ops.MlpBuilder.nvcc_args = lambda _: ['--offload-arch=gfx906', '-O3']"
    (call,) = json.loads(user.run(as_swiglu + COMPILE))
    assert (call["device"], call["targets"]) == (["-O3"], "gfx942")


def test_a_reworded_comment_changes_no_shipped_byte(tmp_path):
    plain = 'def answer():\n    return "# 42"\n'
    worded = '"""Title.\n\nMore."""\n\n# Why.\ndef answer():\n    """What."""\n    return "# 42"  # how\n'
    write_files(tmp_path, {"worded.py": worded})
    assert shipped_source(tmp_path / "worded.py") == plain
