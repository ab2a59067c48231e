"""A compile-only ROCm torch, made of the CUDA wheel: ROCm's headers are CUDA's after hipify."""

import re
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tools.mirror import dists, stubs
from tools.mirror.cache import cache_dir, once, recipe, run
from tools.mirror.dists import Member, file_members, text_member, write_wheel
from tools.mirror.downloads import download
from tools.mirror.families import TARGETS
from tools.mirror.toolchain import HIP_VERSION, ROCM_VERSION

RELEASE = "2.9.1"
VERSION = f"{RELEASE}+rocm{ROCM_VERSION}"
SHA256 = {
    "3.10": "9fd35c68b3679378c11f5eb73220fdcb4e6f4592295277fbb657d31fd053237c",
    "3.11": "d033ff0ac3f5400df862a51bdde9bad83561f3739ea0046e68f5401ebfa67c1b",
    "3.12": "27331cd902fb4322252657f3902adf1c4f6acad9dcad81d8df3ae14c7c4f07c4",
    "3.13": "524de44cd13931208ba2c4bde9ec7741fd4ae6bfd06409a604fc32f6520c2bc9",
    "3.14": "c432d04376f6d9767a9852ea0def7b47a7bbc8e7af3b16ac9cf9ce02b12851c9",
}
INFO = f"torch-{RELEASE}.dist-info"
LEFT_OUT = (
    "torch/lib/libtorch_cuda",
    "torch/lib/libtorch_nvshmem",
    "torch/lib/libcaffe2_nvrtc",
    "torch/bin/protoc",
    *(f"{INFO}/{name}" for name in ("METADATA", "RECORD", "WHEEL")),
)
# hipify knows torch's files by where they lie in torch's source tree.
CUDA_HEADERS = ("c10/cuda", "ATen/cuda", "ATen/native/cuda", "ATen/hip", "THC")
HIP_HEADERS = ("c10/hip", "ATen/hip", "ATen/native/hip", "THH")
HIPIFY = """
import os, sys
sys.path.insert(0, "torch/utils")
from hipify.hipify_python import hipify
tree = os.path.abspath("tree")
hipify(tree, output_directory=tree, includes=["*"], hip_clang_launch=True, show_progress=False)
"""
# As in AMD's torch, which calls it first of all. The runtime is absent where torch was installed without its needs.
ROCM_INIT = f"""\
import ctypes
from pathlib import Path


def initialize():
    torch = Path(__file__).parent
    own = [torch / "lib" / name for name in {stubs.HIP}]
    for library in (torch.parent / "_rocm_sdk_core/lib/libamdhip64.so.7", *own):
        if library.is_file():
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
"""
# ROCm's torch asks for a dozen of AMD's libraries here, of which the mirror has only the headers.
FIND_HIP = "find_package(hip REQUIRED CONFIG)\n"


def build_torch(python: str) -> Path:
    """The cached folder that holds the wheel for one Python."""
    key = recipe(
        *(Path(str(module)) for module in (__file__, dists.__file__, stubs.__file__)),
        HIP_VERSION,
        VERSION,
        *TARGETS,
    )
    return once(cache_dir() / f"torch-{python}-{key}", lambda folder: _fill(folder, python, key))


def rocm_metadata(cuda_metadata: str) -> str:
    head, _, description = cuda_metadata.partition("\n\n")
    lines = [
        f"Version: {VERSION}" if line.startswith("Version:") else line
        for line in head.splitlines()
        if not re.match(r"Requires-Dist: (nvidia-|triton)", line)
    ]
    lines.append(f"Requires-Dist: rocm[libraries]=={ROCM_VERSION}")
    for target in TARGETS:
        extra = f"device-{target}"
        lines.append(f"Provides-Extra: {extra}")
        lines.append(f'Requires-Dist: amd-torch-{extra}=={VERSION}; extra == "{extra}"')
    return "\n".join([*lines, "", description])


def rocm_version_module(cuda_module: str) -> str:
    values = {"__version__": VERSION, "cuda": None, "hip": HIP_VERSION}
    for name, value in values.items():
        cuda_module = re.sub(rf"(?m)^({name}\b.*?= ).*", rf"\g<1>{value!r}", cuda_module)
    return cuda_module


def rocm_cmake_file(name: str, cuda_file: str) -> str:
    if name.endswith("/public/cuda.cmake"):
        return FIND_HIP
    text = re.sub(r"(?m)^list\(APPEND _cmake_import_check.*nvshmem.*|^.*DEPENDENT_LIBRARIES.*nvshmem.*", "", cuda_file)
    return re.sub(r"(c10|torch)_cuda", r"\1_hip", text).replace("torch::cudart", "hip::host")


def _fill(folder: Path, python: str, key: str) -> None:
    abi = "cp" + python.replace(".", "")
    name = f"torch-{RELEASE}-{abi}-{abi}-manylinux_2_28_x86_64.whl"
    scratch = folder / "scratch"
    with zipfile.ZipFile(download("torch", name, SHA256[python])) as cuda:
        libraries = {
            name: Path(cuda.extract(name, scratch))
            for name in cuda.namelist()
            if re.fullmatch(r"torch/lib/[^/]+\.so[.\d]*", name) and not name.startswith(LEFT_OUT)
        }
        # These are the same for every Python.
        hip = once(cache_dir() / f"hip-libraries-{key}", lambda new: _write_hip_libraries(cuda, new))
        headers = once(cache_dir() / f"hip-headers-{key}", lambda new: _hipify(cuda, new))
        for stub in (*stubs.write_stubs(list(libraries.values()), scratch), *(hip / name for name in stubs.HIP)):
            libraries[f"torch/lib/{stub.name}"] = stub
        files = libraries | {
            f"torch/include/{path.relative_to(headers)}": path for path in sorted(headers.rglob("*")) if path.is_file()
        }
        info = rocm_metadata(cuda.read(f"{INFO}/METADATA").decode())
        tag = f"{abi}-{abi}-linux_x86_64"
        write_wheel(folder, "torch", VERSION, _members(cuda, files), info=info, tag=tag)
    shutil.rmtree(scratch)


def _members(cuda: zipfile.ZipFile, files: dict[str, Path]) -> Iterator[Member]:
    yield from file_members(files)
    yield text_member("torch/_rocm_init.py", ROCM_INIT)
    for entry in cuda.infolist():
        name = entry.filename
        if entry.is_dir() or name in files or name.startswith(LEFT_OUT):
            continue
        if name == "torch/version.py":
            yield text_member(name, rocm_version_module(cuda.read(name).decode()))
            continue
        if name.startswith(("torch/share/cmake/Caffe2/", "torch/share/cmake/Torch/")):
            yield text_member(name, rocm_cmake_file(name, cuda.read(name).decode()))
            continue
        with cuda.open(entry) as content:
            mode = 0o755 if entry.external_attr >> 16 & 0o100 else 0o644
            yield Member(name.replace(INFO, f"torch-{VERSION}.dist-info"), content, mode)


def _write_hip_libraries(cuda: zipfile.ZipFile, folder: Path) -> None:
    c10, torch = (Path(cuda.extract(f"torch/lib/lib{name}_cuda.so", folder / "scratch")) for name in ("c10", "torch"))
    stubs.write_hip_libraries(c10, torch, folder)
    shutil.rmtree(folder / "scratch")


def _hipify(cuda: zipfile.ZipFile, headers: Path) -> None:
    scratch = headers / "scratch"

    def in_tree(folder: str) -> Path:
        return scratch / "tree" / ("" if folder.startswith("c10") else "aten/src") / folder

    wanted = ("torch/utils/hipify/", *(f"torch/include/{folder}/" for folder in CUDA_HEADERS))
    cuda.extractall(scratch, [name for name in cuda.namelist() if name.startswith(wanted)])
    for folder in CUDA_HEADERS:
        shutil.copytree(scratch / "torch/include" / folder, in_tree(folder))
    run(sys.executable, "-I", "-c", HIPIFY, cwd=scratch)
    for folder in HIP_HEADERS:
        shutil.copytree(in_tree(folder), headers / folder)
    shutil.rmtree(scratch)
