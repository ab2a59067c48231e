"""A pip index of small stand-ins for ROCm torch, the ROCm SDK and the build tools."""

import functools
import hashlib
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path
from urllib.parse import quote

from tests.support import binaries

FILES = Path(__file__).with_name("world_files")
PYTHON = "{}.{}".format(*sys.version_info)
ROCM_SDK = """\
import sys
from pathlib import Path
if sys.argv[1] == "path":
    print(Path(__file__).parent.parent / "_rocm_sdk_devel")
"""


@functools.cache
def libc10():
    return binaries.library(binaries.defining("c10_answer"), soname="libc10.so")


def torch_files(version, hip="7.2.53211", rocm=None, header="#define TORCH_ANSWER 1\n"):
    declared = f"__version__ = {version!r}\nhip = {hip!r}\ncuda = None\ngit_version = {'f' * 40!r}\n"
    return {
        "torch/__init__.py": "from . import version\n__version__ = version.__version__\n",
        "torch/version.py": declared + (f"rocm = {rocm!r}\n" if rocm else ""),
        "torch/include/torch/extension.h": "#pragma once\n#include <Python.h>\n#include <ATen/ATen.h>\n",
        "torch/include/ATen/ATen.h": f'#pragma once\nextern "C" int c10_answer();\n{header}',
        "torch/lib/libc10.so": libc10(),
        "torch/utils/__init__.py": "",
        "torch/utils/cpp_extension.py": (FILES / "cpp_extension.py").read_text(),
        "torch/utils/hipify/__init__.py": "",
        "torch/utils/hipify/hipify_python.py": (FILES / "hipify_python.py").read_text(),
    }


def sdk_files(hipcc="7.2.53211-stub", prefix="_rocm_sdk_devel/"):
    return {
        f"{prefix}bin/hipcc": f'#!/bin/sh\nexec "{sys.executable}" -S "$(dirname "$0")/hipcc.py" "$@"\n',
        f"{prefix}bin/hipcc.py": (FILES / "hipcc.py").read_text(),
        f"{prefix}bin/version": hipcc,
        f"{prefix}include/hip/hip_runtime.h": "",
        f"{prefix}include/hipblas/hipblas.h": "",
    }


class Index:
    def __init__(self, folder):
        self.folder = folder
        self.hashes = True

    def add(self, name, version, files=None, requires=(), extras=(), tag="py3-none-any"):
        """Write a wheel, with the same bytes each time, and list it."""
        stem = f"{name.replace('-', '_')}-{version}"
        lines = [f"Requires-Dist: {line}" for line in requires] + [f"Provides-Extra: {extra}" for extra in extras]
        members = {
            **(files or {}),
            f"{stem}.dist-info/METADATA": "\n".join(
                ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines]
            ),
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        }
        members = {path: data.encode() if isinstance(data, str) else data for path, data in members.items()}
        rows = [",".join(map(str, binaries.record_row(path, data))) for path, data in members.items()]
        members[f"{stem}.dist-info/RECORD"] = "\n".join([*rows, f"{stem}.dist-info/RECORD,,"]).encode()
        project = self.folder / name
        project.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(project / f"{stem}-{tag}.whl", "w") as archive:
            for path, data in members.items():
                member = zipfile.ZipInfo(path)
                member.external_attr = (0o100755 if data.startswith(b"#!") else 0o100644) << 16
                archive.writestr(member, data)
        links = []
        for wheel in sorted(project.glob("*.whl")):
            fragment = f"#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" if self.hashes else ""
            links.append(f'<a href="{quote(wheel.name)}{fragment}">{wheel.name}</a>')
        (project / "index.html").write_text("\n".join(links))

    def add_tools(self, version="80.0"):
        """The real setuptools and ninja of the test environment, behind two tiny wheels."""
        self.add("build-tools", version, {"real-setuptools.pth": sysconfig.get_path("purelib") + "\n"})
        ninja = shutil.which("ninja", path=sysconfig.get_path("scripts"))
        assert ninja, "ninja is not installed"
        self.add("ninja", "1.0", {"ninja-1.0.data/scripts/ninja": f'#!/bin/sh\nexec "{ninja}" "$@"\n'})

    def add_torch(self, torch="2.9.1", rocm="7.2.4", pythons=None, chips=(), **details):
        version = f"{torch}+rocm{rocm}"
        requires = [f"rocm[libraries]=={rocm}"]
        requires += [f"amd-torch-device-{chip}=={version}; extra == 'device-{chip}'" for chip in chips]
        tags = [f"cp{p.replace('.', '')}-cp{p.replace('.', '')}-linux_x86_64" for p in pythons or ()]
        for tag in tags or ["py3-none-any"]:
            extras = [f"device-{chip}" for chip in chips]
            self.add("torch", version, torch_files(version, **details), requires, extras, tag)

    def add_rocm(self, rocm="7.2.4", hipcc="7.2.53211-stub", core=True):
        requires = [f"rocm-sdk-core=={rocm}", f"rocm-sdk-devel=={rocm}; extra == 'devel'"]
        self.add("rocm", rocm, {"rocm_sdk/__main__.py": ROCM_SDK}, requires, ["libraries", "devel"])
        self.add("rocm-sdk-devel", rocm, sdk_files(hipcc))
        if core:
            self.add("rocm-sdk-core", rocm)
