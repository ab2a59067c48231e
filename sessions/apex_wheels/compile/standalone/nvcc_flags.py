"""nvcc's flags, as clang takes them for HIP."""

import re
from collections.abc import Iterator

# Each has a value, after `=` or as the next word. They tune nvcc's own steps or its messages, or name NVIDIA's GPUs.
_DROPPED_WITH_VALUE = re.compile(
    r"-X(ptxas|fatbin|cudafe|nvlink|cicc|archive)|--(ptxas|fatbin|nvlink|archive)-options|--machine"
    r"|--?(diag-(suppress|warn|error)|maxrregcount|threads|split-compile(-extended)?|keep-dir|cudart|cudadevrt"
    r"|compress-mode|static-global-template-stub|device-entity-has-hidden-visibility|frandom-seed)"
    r"|-(t|gencode|arch|code|ccbin|dopt|Ofc|opt-info)"
    r"|--(generate-code|gpu-architecture|gpu-code|compiler-bindir|dopt|Ofast-compile|optimization-info)"
)
_DROPPED = re.compile(
    r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda|allow-unsupported-compiler|forward-unknown-[\w-]+|keep"
    r"|restrict|extra-device-vectorization|no-compress|(no-)?display-error-number|no-host-device-[\w-]+"
    r"|keep-device-functions|Wno-deprecated-gpu-targets|Wext-lambda-captures-this|Wdefault-stream-launch|Wmissing-launch-bounds)"
    r"|-(G|t\d+|lineinfo|res-usage|src-in-ptx|dlto|lto|ewp|err-no|no-err-no)"
    r"|--(device-debug|debug|generate-line-info|resource-usage|source-in-ptx|dlink-time-opt|extensible-whole-program)"
    r"|--W(reorder|no-deprecated-declarations)"
)
_FLUSH = "-fgpu-flush-denormals-to-zero"
_ROUGH = "-fno-hip-fp32-correctly-rounded-divide-sqrt"
_KEEP_SUBNORMALS, _PRECISE = "-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt"
# Wherever it stands, the first of each pair rules out the second. torch adds -fno-gpu-rdc unless it sees clang's flag.
_OVERRULES = {_KEEP_SUBNORMALS: _FLUSH, _PRECISE: _ROUGH, "-fgpu-rdc": "-fno-gpu-rdc"}
# Not -ffast-math, which also assumes that no value is infinite or NaN. nvcc's flag does not.
_FAST_MATH = [_FLUSH, _ROUGH]
RELOCATABLE = "-fgpu-rdc"
_SWITCHES = {
    "use_fast_math": _FAST_MATH,
    "disable-warnings": ["-w"],
    "no-exceptions": ["-fno-exceptions"],
    **{name: [RELOCATABLE, "-c"] for name in ("dc", "device-c")},
}
# By name and value. A value that is not listed is clang's default.
_CHOICES = {
    "ftz": {"true": [_FLUSH], "false": [_KEEP_SUBNORMALS]},
    **{name: {"true": [_PRECISE]} for name in ("prec-div", "prec-sqrt")},
    "fmad": {"false": ["-ffp-contract=off"]},
    "default-stream": {"per-thread": ["-fgpu-default-stream=per-thread"]},
    **{name: {"true": [RELOCATABLE]} for name in ("rdc", "relocatable-device-code")},
}
_RENAMED = {
    "--pre-include": "-include",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
}
_LIBRARIES = {
    **dict.fromkeys(("cuda", "cudart", "cudart_static", "cudadevrt"), "amdhip64"),
    **{f"cu{name}": f"hip{name.lower()}" for name in ("blas", "blasLt", "fft", "rand", "solver", "sparse")},
    **{f"{name}_cuda": f"{name}_hip" for name in ("c10", "torch")},
    "nvrtc": "hiprtc",
    "nccl": "rccl",
}
_IN_THE_TOOLKIT = re.compile(r"-[IL]/usr/local/cuda\b.*")  # which only some builders have
_WARNING_KINDS = re.compile(r"(all-warnings|cross-execution-space-call|reorder|default-stream-launch|ext-lambda)\S*")
_FOR_THE_HOST = ("-Xcompiler", "--compiler-options")
_FOR_THE_LINKER = ("-Xlinker", "--linker-options")
# nvcc preprocesses GPU code with the host compiler too. A word without a dash is the value of the flag before it.
_FOR_EVERY_PASS = re.compile(r"[^-].*|-[DUIi].*|--(param|sysroot|include).*|-f(PIC|pic)|-std=.*")
_WORD_OF_A_LIST = re.compile(r"""[^\s,'"]+""")
# g++ links the result, with another OpenMP library than clang's code would call. Without the flag, loops run serially.
_NOT_FOR_CLANG = re.compile(r"-fopenmp|-W(?![apl],).*|-O.*|-g.*|-rdynamic|-fno-gnu-unique")


def translate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The command for clang, and a phrase for each flag that was changed."""
    command: list[str] = []
    changes = []
    for given, translated in _each_flag(arguments):
        command += translated
        if translated != given:
            outcome = f"became {' '.join(translated)}" if translated else "was dropped"
            changes.append(f"{' '.join(given)} {outcome}")
    overruled = {_OVERRULES[word] for word in command if word in _OVERRULES}
    return [word for word in command if word not in overruled], changes


def without_toolkit(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Any compiler's command with ROCm's libraries in place of CUDA's, and a phrase for each change."""
    command, changes = [], []
    for word in arguments:
        library = _LIBRARIES.get(word[2:]) if word.startswith("-l") else None
        if _IN_THE_TOOLKIT.fullmatch(word):
            changes.append(f"{word} was dropped")
        elif library:
            changes.append(f"{word} became -l{library}")
            command.append(f"-l{library}")
        else:
            command.append(word)
    return command, changes


def _each_flag(arguments: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each flag with its value, and what takes its place."""
    at = 0
    while at < len(arguments):
        word = arguments[at]
        name, *joined = re.split(r"[= ]", word, maxsplit=1)
        value = "".join(joined or arguments[at + 1 : at + 2])
        translated = _with_value(name, value)
        length = 1 if translated is None or joined else 2
        if translated is None:
            translated = _alone(word)
        yield arguments[at : at + length], translated
        at += length


def _alone(word: str) -> list[str]:
    if _DROPPED.fullmatch(word):
        return []
    return _SWITCHES.get(word.lstrip("-"), [word]) if word.startswith("-") else [word]


def _with_value(name: str, value: str) -> list[str] | None:
    """None if `name` is no flag of nvcc's that takes a value."""
    if _DROPPED_WITH_VALUE.fullmatch(name) or (name in ("-Werror", "--Werror") and _WARNING_KINDS.fullmatch(value)):
        return []
    if name.startswith("-") and name.lstrip("-") in _CHOICES:
        return _CHOICES[name.lstrip("-")].get(value, [])
    if name in _RENAMED:
        return [word for each in value.split(",") for word in (_RENAMED[name], each)]
    if name in _FOR_THE_HOST:
        return [word for flag in _WORD_OF_A_LIST.findall(value) for word in _for_the_host(flag)]
    if name in _FOR_THE_LINKER:
        return [word for flag in _WORD_OF_A_LIST.findall(value) for word in ("-Xlinker", flag)]
    if name in ("-x", "--x") and value == "cu":
        return ["-x", "hip"]
    if name in ("-std", "--std") and value.startswith("c++"):
        return [f"-std={value}"]
    return None


def _for_the_host(flag: str) -> list[str]:
    if _NOT_FOR_CLANG.fullmatch(flag):
        return []
    return [flag] if _FOR_EVERY_PASS.fullmatch(flag) else ["-Xarch_host", flag]
