"""An extension with one real kernel and none of torch's headers, so that the real hipcc builds it in seconds."""

import json
import zipfile

from tests.support.world import write_files
from tests.support.world_index import PYTHON

BINDING = """\
#include <Python.h>
void start(float *);
static PyObject *scale(PyObject *, PyObject *) { start(nullptr); Py_RETURN_NONE; }
static PyMethodDef functions[] = {{"scale", scale, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", "", -1, functions};
PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
"""
SETUP = """\
import os, shutil, subprocess
import torch
from setuptools import find_packages, setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

sources, options, metadata = ["src/binding.cpp", "src/scale.cu"], {{}}, {{}}
{lines}
extensions = [CUDAExtension("sample._native", sources, **options)]
commands = {{"build_ext": BuildExtension}}
setup(name="sample", version="0.3", packages=find_packages(), ext_modules=extensions, cmdclass=commands, **metadata)
"""


def kernel(body="x[threadIdx.x] *= 3;", before=""):
    return (
        f"#include <cuda_runtime.h>\n{before}\n__global__ void scale_kernel(float *x) {{\n{body}\n}}\n"
        "void start(float *x) { scale_kernel<<<1, 64>>>(x); }\n"
    )


def extension(lines="", files=None):
    """`lines` go into its setup.py, where they may change `sources`, `options` and `metadata`."""
    return {
        "setup.py": SETUP.format(lines=lines),
        "sample/__init__.py": "import torch\nfrom . import _native\n",
        "src/binding.cpp": BINDING,
        "src/scale.cu": kernel(),
    } | (files or {})


def build(world, files, *flags, code=0, env=None, folder="", **recipe):
    """With keys for its recipe, the recipe that is worked out gets them. Returns what the build said."""
    write_files(world.home / "sample", files)
    project = f"sample/{folder}" if folder else "./sample"
    if "APEX_WHEELS_CONFIG" in world.env:  # the mirror, to which the small world's settings do not apply
        world.settings = {}
        world.configure("projects")
    if recipe:
        world.configure("projects.sample", **world.json("recipe", project)["projects"]["sample"] | recipe)
        project = "sample"
    cell = ["--torch", "release/2.9", "--gfx", "gfx94X-dcgpu"]
    return world.run("build", "--project", project, "--python", PYTHON, *cell, *flags, code=code, env=env).said


def result(world):
    (folder,) = (world.home / ".work" / "dist").glob("*/sample")
    return folder


def audit(world):
    return json.loads((result(world) / "audit.json").read_text())


def read(world, ending):
    """The one file of the wheel whose name ends so."""
    (wheel,) = result(world).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(ending))
        return archive.read(name)
