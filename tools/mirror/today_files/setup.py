"""Stands in for ROCm/apex's setup.py where that is not handed in. It reads the same variables."""

import os
import shutil
import sys
from pathlib import Path

import torch
from setuptools import find_packages, setup
from torch.utils.cpp_extension import BuildExtension

sys.path.insert(0, str(Path.cwd()))
from op_builder.all_ops import ALL_OPS


def is_wanted(op):
    return bool(int(os.environ.get(op.BUILD_VAR) or 0) or os.environ.get(op.INCLUDE_FLAG)) and op.is_compatible()


def release(version):
    return ".".join((version or "0.0").split(".")[:2])


installed = {name: is_wanted(op) for name, op in ALL_OPS.items()}
for name, op in ALL_OPS.items():
    if torch.version.hip and op.is_compatible() and not installed[name]:
        op.hipify_extension()
extensions = [op.builder() for name, op in ALL_OPS.items() if installed[name]]

versions = {"version": torch.__version__, "cuda_version": torch.version.cuda, "hip_version": torch.version.hip}
torch_info = {key: release(version) for key, version in versions.items()}
Path("apex/git_version_info_installed.py").write_text(f"installed_ops={installed}\ntorch_info={torch_info}\n")
for link in [path for path in Path("apex").iterdir() if path.is_symlink()]:
    target = link.resolve()
    link.unlink()
    shutil.copytree(target, link)
shims = [Path(shutil.copy(f"compatibility/{name}.py", ".")) for name in ALL_OPS]
sys.argv = [word for word in sys.argv if word not in ("--cpp_ext", "--cuda_ext")]
setup(
    name="apex",
    version=os.environ.get("BUILD_VERSION") or Path("version.txt").read_text().strip(),
    packages=find_packages(include=["apex", "apex.*"]),
    py_modules=list(ALL_OPS),
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension},
    install_requires=Path("requirements.txt").read_text().split(),
    include_package_data=True,
)
for shim in shims:
    shim.unlink()
