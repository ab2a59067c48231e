"""A relocatable ROCM_HOME, laid out from Debian's packages."""

import re
import shutil
from pathlib import Path

from tools.mirror import debian, runtime
from tools.mirror.cache import MirrorError, cache_dir, once, recipe, run, write
from tools.mirror.debian import Packages
from tools.mirror.families import TARGETS

ROCM_VERSION = "7.2.4"
HIP_VERSION = "7.2.53211"

BOOKWORM = ("bookworm-security", "bookworm")
# These two suites move, so each of their packages is named with its version.
MOVING = ("experimental", "sid")
HIP = """
    hipcc=7.2.4+dfsg-1~exp1 libamdhip64-dev=7.2.4-1~exp2 libamdhip64-7=7.2.4-1~exp2
    libhsa-runtime64-1=7.2.4+dfsg-1~exp1 rocm-device-libs-22=7.2.4+dfsg-1~exp1 librocm-core-dev=7.2.4-1~exp1
    libhipblas-dev=7.2.4-1~exp1 libhipblas-common-dev=7.2.4-1~exp1 libhipblaslt-dev=7.2.4+dfsg-1~exp1
    librocblas-dev=7.2.4-1~exp1 libhipsparse-dev=7.2.4-1~exp1 libhipsolver-dev=7.2.4-1~exp1
    librocsolver-dev=7.2.4-1~exp1+b1 librocthrust-dev=7.2.4-1~exp1 librocprim-dev=7.2.4-1~exp1
    libhipcub-dev=7.2.4-1~exp1 librocrand-dev=7.2.4-1~exp1 libhiprand-dev=7.2.4-1~exp1
"""
GROUPS = {
    "llvm": [
        Packages(
            "clang-22 lld-22 llvm-22 clang-tools-22 libclang-cpp22 libllvm22 libclang-common-22-dev libclang-rt-22-dev",
            BOOKWORM,
        )
    ],
    # What LLVM and the HIP runtime load, and a Debian with only git and Python lacks.
    "support": [
        Packages("libz3-4 libxml2 libicu72 libedit2 libbsd0 libcurl4", BOOKWORM[::-1]),
        Packages("libdrm2 libdrm-amdgpu1 libelf1 libnuma1", BOOKWORM[::-1]),
    ],
    "hip": [Packages(HIP, MOVING)],
    "newer": [Packages("libc6 libstdc++6 libgcc-s1", ("trixie",))],  # Debian 12's are too old for that hipcc
}
LLVM_PROGRAMS = (
    "clang clang++ clang-22 lld ld.lld clang-offload-bundler clang-linker-wrapper "
    "clang-offload-packager llvm-offload-binary llvm-objcopy llvm-objdump llvm-readobj "
    "llvm-readelf llvm-strip"
)
LOADER = "ld-linux-x86-64.so.2"
MULTIARCH = "usr/lib/x86_64-linux-gnu"

# A link to the root is kept unresolved: hipcc passes these paths through a shell.
HIPCC = f"""#!/bin/sh
self=$0
[ -L "$self" ] && self=$(/usr/bin/readlink -f "$self")
case $self in */*) ;; *) self=./$self ;; esac
root=$(CDPATH= cd -- "${{self%/*}}/.." && pwd)
export HIP_PLATFORM=amd ROCM_PATH="$root" HIP_PATH="$root" HIP_CLANG_PATH="$root/lib/llvm/bin"
export HIP_DEVICE_LIB_PATH="$root/lib/llvm/amdgcn/bitcode"
newer=$root/libexec/newer
exec "$newer/{LOADER}" --library-path "$newer" "$newer/${{self##*/}}" "$@"
"""


def build_toolchain() -> Path:
    """The cached ROCM_HOME. Its libexec/newer holds hipcc with the glibc that it needs."""
    key = recipe(Path(__file__), Path(debian.__file__), Path(runtime.__file__))
    return once(cache_dir() / f"toolchain-{key}", _fill)


def known_targets(root: Path) -> tuple[str, ...]:
    return tuple((root / ".info/targets").read_text().split())


def _fill(root: Path) -> None:
    scratch = root / "scratch"
    versions = debian.unpack(GROUPS, scratch)
    _lay_out_llvm(scratch, root / "lib/llvm")
    _lay_out_hip(scratch, root)
    shutil.rmtree(scratch)
    write(root / ".info/version", f"{ROCM_VERSION}\n")
    write(root / ".info/debian-packages", "\n".join(versions) + "\n")
    write(root / ".info/targets", "\n".join(_probe_targets(root)) + "\n")
    # hipcc cannot start clang from a path with a space, which the cache's may have.
    answer = run("/proc/self/cwd/bin/hipcc", "--version", cwd=root)
    if f"HIP version: {HIP_VERSION.rpartition('.')[0]}." not in answer:
        raise MirrorError(f"The mirror's torch names HIP {HIP_VERSION}, but hipcc says:\n{answer}")


def _move(sources: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        source.rename(folder / source.name)


def _lay_out_llvm(scratch: Path, llvm: Path) -> None:
    unpacked = scratch / "llvm/usr/lib/llvm-22"
    _move([unpacked / "bin" / name for name in LLVM_PROGRAMS.split()], llvm / "bin")
    resources = llvm / "lib/clang/22"
    _move([unpacked / "lib/clang/22/include"], resources)
    builtins = unpacked / "lib/clang/22/lib/linux/libclang_rt.builtins-x86_64.a"
    _move([builtins], resources / "lib/linux")
    _move([*(scratch / "llvm" / MULTIARCH).glob("lib*.so.22*")], llvm / "lib")
    support = scratch / "support" / MULTIARCH
    for name in ("libz3", "libxml2", "libicuuc", "libicudata", "libedit", "libbsd", "libcurl"):
        _move([*support.glob(f"{name}.so.*")], llvm / "lib")
    for name in ("libxml2.so.2", "libicuuc.so.72", "libedit.so.2"):
        runtime.patchelf("--set-rpath", "$ORIGIN", (llvm / "lib" / name).resolve())
    _move([scratch / "hip/usr/lib/llvm-22/lib/clang/22/amdgcn"], llvm)
    (resources / "amdgcn").symlink_to("../../../amdgcn")


def _lay_out_hip(scratch: Path, root: Path) -> None:
    hip, newer = scratch / "hip", scratch / "newer"
    _move([hip / "usr/include"], root)
    _move([hip / "usr/share/hip"], root / "share")
    _move([*(hip / MULTIARCH).glob("libamdhip64.so*"), *(hip / MULTIARCH).glob("libhsa-runtime64.so*")], root / "lib")
    for name in runtime.NEEDS:
        shutil.copyfile(scratch / "support" / MULTIARCH / name, root / "lib" / name)
    runtime.make_loadable(root / "lib")
    _lay_out_cmake_files(hip / MULTIARCH / "cmake", root / "lib/cmake")
    programs = [hip / "usr/bin/hipcc", hip / "usr/bin/hipconfig", newer / MULTIARCH / LOADER]
    _move([*programs, *(newer / MULTIARCH).glob("lib*.so.*")], root / "libexec/newer")
    (root / "amdgcn").symlink_to("lib/llvm/amdgcn")
    (root / "llvm").symlink_to("lib/llvm")
    for name in ("hipcc", "hipconfig"):
        write(root / "bin" / name, HIPCC, executable=True)
    write(root / "bin/rocm_agent_enumerator", "#!/bin/sh\necho gfx000\n", executable=True)


def _lay_out_cmake_files(unpacked: Path, folder: Path) -> None:
    """Debian's lie one folder deeper than AMD's, and count their way up from there."""
    unpacked.rename(folder)
    one_step_up = 'get_filename_component(_IMPORT_PREFIX "${_IMPORT_PREFIX}" PATH)\n'
    for path in folder.rglob("*.cmake"):
        text = path.read_text().replace("/lib/x86_64-linux-gnu", "/lib").replace(one_step_up, "", 1)
        path.write_text(re.sub(r'/\.\.((/\.\.){3,}/")', r"\1", text))
    for name in ("amd_comgr", "hsa-runtime64"):  # HIP's files ask for these, and take nothing from them
        write(folder / name / f"{name}-config.cmake", "")


def _probe_targets(root: Path) -> list[str]:
    """The targets for which there is both a code generator and a device library."""
    clang = root / "lib/llvm/bin/clang"
    ask = '"$0" --target=amdgcn-amd-amdhsa -nogpulib --print-supported-cpus 2>&1'
    known = set(re.findall(r"gfx\w+", run("sh", "-c", ask, clang)))
    bitcode = root / "amdgcn/bitcode"
    return [
        target for target in TARGETS if target in known and (bitcode / f"oclc_isa_version_{target[3:]}.bc").exists()
    ]
