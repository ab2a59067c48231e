"""Upstream's compiler flags, with the build host taken out and the cell put in."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from . import spelling

# Guessed from the build host, or decided by the cell.
_DROPPED = re.compile(
    r"-mtune=native|-g(gdb|dwarf-)?\d?|-lineinfo|--generate-line-info|-MM?D"
    r"|--generate-dependencies-with-compile|--offload-compress"
    r"|(--offload-arch|--amdgpu-target|--cuda-gpu-arch|-gencode|--generate-code|-arch|--gpu-architecture|--threads"
    r"|-MF|--dependency-output|-ccbin|--compiler-bindir)=.*"
)
# Lets the compiler use instructions that the oldest CPU of the wheel's platform lacks.
# In CCC_OVERRIDE_OPTIONS, clang takes a flag behind a + or a ^.
_NEWER_CPU = re.compile(
    r"-target-(cpu=|feature=\+).*|[+^]?(-m|--machine[-=])((arch|cpu)=(?!(x86-64|armv8-a)$).*|"
    r"(3dnow|abm|adx|aes|amx|apx|avx(?!256-split)|bmi|cldemote|clflushopt|clwb|clzero|cmpccxadd|crc32|cx16|enqcmd|evex"
    r"|f16c|fma|fsgsbase|gfni|hle|hreset|kl|lwp|lzcnt|movbe|movdir|movrs|mwait|pclmul|pconfig|pku|popcnt|prefetch|prfchw"
    r"|ptwrite|raoint|rdpid|rdrnd|rdseed|rtm|sahf|serialize|sgx|sha|shstk|sm[34]|sse2avx|s?sse[345]|tbm|tsxldtrk|uintr"
    r"|usermsr|vaes|vpclmulqdq|waitpkg|wbnoinvd|widekl|xop|xsave).*)"
)
_WAVEFRONT = "-DROCM_WAVEFRONT_SIZE="
WAVEFRONT_HEADER = """\
// The family mixes wavefront sizes. Each device pass gets its own; the host pass has no right value, so it gets none.
#if defined(__GFX9__)
#define ROCM_WAVEFRONT_SIZE 64
#elif defined(__HIP_DEVICE_COMPILE__)
#define ROCM_WAVEFRONT_SIZE 32
#endif
"""


def output_of(arguments: list[str]) -> str:
    """The file that the command writes. It is empty if the command names none."""
    return arguments[arguments.index("-o") + 1] if "-o" in arguments[:-1] else ""


def split_command(arguments: list[str], source: str) -> tuple[list[str], str]:
    """The flags and the output of a command that compiles `source`."""
    at = arguments.index("-o")
    others = arguments[:at] + arguments[at + 2 :]
    return [word for word in others if word not in ("-c", source)], arguments[at + 1]


def wavefront_flags(targets: list[str], mixed_header: str) -> list[str]:
    sizes = {64 if target.startswith("gfx9") else 32 for target in targets}
    return [f"{_WAVEFRONT}{sizes.pop()}"] if len(sizes) == 1 else ["-include", mixed_header]


def for_any_cpu(arguments: list[str], allowed: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command without the flags that ask for a newer CPU, and those flags. `allowed` holds shell-style patterns."""
    found = []

    def unwanted(flag: str) -> bool:
        if _NEWER_CPU.fullmatch(flag) and not any(fnmatchcase(flag, pattern) for pattern in allowed):
            found.append(flag)
        return flag in found

    kept = spelling.without(arguments, unwanted)
    return (kept if found else arguments), found


def for_compiling(arguments: list[str], standard: int, wavefront: list[str]) -> list[str]:
    kept: list[str] = []
    for argument in spelling.without(arguments, lambda flag: _DROPPED.fullmatch(flag) is not None):
        if argument.startswith(_WAVEFRONT):
            kept += wavefront
        elif argument in ("-D__AVX512__", "-D__AVX256__"):
            kept.append("-D__SCALAR__")
        elif match := re.fullmatch(r"(--?std=(?:c|gnu)\+\+)(11|14|17)", argument):
            kept.append(f"{match[1]}{max(int(match[2]), standard)}")
        else:
            kept.append(argument)
    return kept


def for_linking(arguments: list[str]) -> list[str]:
    """The command without its search paths into this machine."""
    return [word for word in arguments if not re.fullmatch(r"-Wl,(--enable-new-dtags,)?(--?rpath[,=]|-R)/[^,]*", word)]


def relocate(argument: str, places: Sequence[tuple[str, str]]) -> str:
    """Swap an absolute folder for its stand-in, which is the same in every cell."""
    option = next((option for option in ("-I", "-L", "-isystem") if argument.startswith(option)), "")
    path = argument[len(option) :]
    for real, stand_in in places:
        if path == real or path.startswith(f"{real}/"):
            return option + (stand_in + path[len(real) :]).removeprefix("./")
    return argument
