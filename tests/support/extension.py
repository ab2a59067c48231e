"""A small extension with the habits of real ones, for the small world."""

import io
import tarfile

SETUP = """\
import os
import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

PACKAGE_NAME = "Tiny-Ext"
sources, commands = ["csrc/module.cpp"], {"build_ext": BuildExtension}
if os.getenv("FORCE_CUDA", "0") == "1":
    sources.append("csrc/kernel.cu")
extensions = [CUDAExtension("tiny_ext._C", sources)]


def find_version():
    return open("tiny_ext/__init__.py").read().split('"')[1]


# more
setup(name=PACKAGE_NAME, version=find_version(), packages=["tiny_ext"], ext_modules=extensions, cmdclass=commands)
"""
FILES = {
    "setup.py": SETUP,
    "tiny_ext/__init__.py": '__version__ = "2.1.2"\n',
    "csrc/module.cpp": "int answer() { return 42; }\n",
    "csrc/kernel.cu": "int LaunchKernel() { return 1; }\n",
}


def with_setup(more):
    return FILES | {"setup.py": SETUP.replace("# more", more)}


def write_sdist(path, files=FILES, links=()):
    """Its bytes depend on its path, so that the cache which the tests share never holds another test's copy of it."""
    with tarfile.open(path, "w:gz", pax_headers={"comment": str(path)}) as archive:
        for name, target in dict(links).items():
            member = tarfile.TarInfo(f"tiny_ext-2.1.2/{name}")
            member.type, member.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(member)
        for name, text in files.items():
            member = tarfile.TarInfo(f"tiny_ext-2.1.2/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return path
