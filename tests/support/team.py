"""A team's own extensions, as git repositories in the small world."""

from tests.support.world import commit

SETUP = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="{name}",
    version="1.0",
    packages=["{name}"],
    install_requires={requires!r},
    ext_modules=[CUDAExtension("{name}._C", ["module.cpp", "kernel.cu"])],
    cmdclass={{"build_ext": BuildExtension}},
)
"""
MODULE = """\
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "", -1};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""
KERNEL = "int LaunchKernel() { return 1; }\n"
BROKEN = {"kernel.cu": "int LaunchKernel() { return no_such_name; }\n"}
MEDIAN = "import fastsort\ndef median(values):\n    return fastsort.sort(values)[len(values) // 2]\n"


def write_project(folder, code="", requires=(), files=None):
    name = folder.name
    usual = {"setup.py": SETUP.format(name=name, requires=["torch", *requires]), f"{name}/__init__.py": code}
    commit(folder, usual | {"module.cpp": MODULE, "kernel.cu": KERNEL} | (files or {}))
    return folder.as_uri()


def write_team(folder):
    """Gives each project's origin."""
    return {
        "fastsort": write_project(folder / "fastsort", "sort = sorted\n"),
        "ourlib": write_project(folder / "ourlib", MEDIAN, requires=["fastsort"]),
        "oldnorm": write_project(folder / "oldnorm", files=BROKEN),
    }
