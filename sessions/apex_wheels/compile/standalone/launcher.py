"""Every compiler call of a build passes through here: SETTINGS (host | c | device | cmake | miss) ARGUMENTS...

    setup.py -> launcher (flags) -> compiler cache -> launcher `miss` (job slot, precompiled header) -> compiler
                                                       `-> for each pass of a HIP file, the same again
    CMake    -> launcher         -> compiler cache -> launcher `miss` (job slot) -> compiler

For setup.py, the command that the cache sees has no absolute path, so it is the same for every Python and machine.
"""

import contextlib
import importlib
import json
import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from . import cached, dependencies, flags, habits, spelling, system, traces
else:
    import cached
    import dependencies
    import flags
    import habits
    import spelling
    import system
    import traces

Settings = dict[str, Any]
JOURNAL = "compiled.jsonl"  # one line for each file
RUNNING = "running"  # a folder with one note for each compiler at work, and an empty one for each that waits
ABOUT_SOURCES = "sources.json"  # the precompiled header of each source that gets one
DROPPED = "dropped-flags.txt"
LINKED = "linked"  # a folder with a copy of each library and program that the build made
_DEVICE_SUFFIXES = (".cu", ".hip")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", *_DEVICE_SUFFIXES)
_INCLUDES_FIRST = re.compile(r"--?include\b|-imacros")  # where a precompiled header would have to be
_NO_OBJECT = frozenset(("-E", "-M", "-MM", "-fsyntax-only", "-###", "--version"))
# The compilers read more flags from these.
_FLAG_VARIABLES = ("HIPCC_COMPILE_FLAGS_APPEND", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CCC_OVERRIDE_OPTIONS")


def main(settings_path: str, role: str, *given: str) -> int:
    settings: Settings = json.loads(Path(settings_path).read_text(encoding="utf-8"))
    if role == "miss":
        return int(importlib.import_module("miss").compile_for_real(settings, list(given)))  # a hit need not load it
    if role == "cmake":
        return run_for_cmake(settings, shutil.which(given[0]) or given[0], list(given[1:]))
    opened: list[Path] = []
    arguments = list(spelling.with_files_read(list(given), opened))
    traces.tell_build(settings["scratch"], ((traces.READ, str(path)) for path in opened))
    role, arguments = habits.adapt(settings["scratch"], role, arguments)
    arguments = for_any_cpu(settings, arguments)
    source = only_source(arguments)
    if role == "c":  # the host compiler takes every file for C++ unless it is told
        role, arguments = "host", ["-xc", *arguments] if source.endswith(".c") else arguments
    if source and "-o" in arguments:
        return compile_for_setup(settings, role, arguments, source)
    if "-shared" in arguments:
        arguments = [*settings["link_flags"], *flags.for_linking(arguments)]
    code, _ = system.spawn([settings[role]["compiler"], *arguments], env=traced(settings))
    if code == 0 and "-o" in arguments[:-1] and (output := Path(arguments[arguments.index("-o") + 1])).is_file():
        Path(settings["scratch"], LINKED).mkdir(exist_ok=True)
        shutil.copyfile(output, Path(settings["scratch"], LINKED, system.digest(os.path.abspath(output))))
    return code


def traced(settings: Settings) -> dict[str, str]:
    """The environment of a program whose reads go straight into the build's trace. The launcher's own do not."""
    return {**os.environ, **traces.environment(settings["scratch"])}


def only_source(arguments: list[str]) -> str:
    """Empty unless the command compiles one file."""
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and not word.startswith("-")]
    return sources[0] if "-c" in arguments and len(sources) == 1 else ""


def for_any_cpu(settings: Settings, arguments: list[str]) -> list[str]:
    """Drop the flags that ask for a newer CPU, from the variables too, and note them for the user."""
    arguments, dropped = flags.for_any_cpu(arguments, settings["cpu_flags"])
    for name in _FLAG_VARIABLES:
        kept, found = flags.for_any_cpu(shlex.split(os.environ.get(name, "")), settings["cpu_flags"])
        if found:
            os.environ[name] = shlex.join(kept)
            dropped += found
    if dropped:
        system.append_line(Path(settings["scratch"], DROPPED), " ".join(dropped))
    return arguments


def flags_from_variables() -> list[str]:
    return [word for name in _FLAG_VARIABLES for word in os.environ.get(name, "").split()]


def compile_for_setup(settings: Settings, role: str, arguments: list[str], source: str) -> int:
    at = arguments.index("-o")
    output = os.path.abspath(arguments[at + 1])
    rest = [word for word in arguments[:at] + arguments[at + 2 :] if word not in ("-c", source)]
    rest = [f"-I{os.path.abspath(word[2:])}" if word.startswith("-I") and word[2:] else word for word in rest]
    source, *rest = (flags.relocate(word, settings["places"]) for word in (os.path.abspath(source), *rest))
    os.chdir(settings["tree"])
    rest = [*flags.for_compiling(rest, settings["standard"], settings["wavefront"]), *settings[role]["flags"]]
    if role == "device" and settings["unique_id_flag"]:  # would otherwise come from the absolute path, or by chance
        rest.append(settings["unique_id_flag"] + str(int(system.digest(source), 16) % 2**63))

    from_variables = flags_from_variables()
    about = json.loads(Path(settings["scratch"], ABOUT_SOURCES).read_bytes())
    precompiled = (
        "" if any(map(_INCLUDES_FIRST.match, [*rest, *from_variables])) else about["precompiled"].get(source, "")
    )
    identity = system.digest(settings[role]["identity"], settings["own_code"], precompiled, from_variables)
    compiler = settings[role] | {"identity": identity}
    key = system.digest(identity, [word for word in rest if "--offload-" not in word], Path(source).read_bytes())
    listed = compiler["depend"] and not any(word.startswith("-M") for word in rest)
    step = {"role": role, "source": source, "precompiled": precompiled, "listed": listed, "key": key}
    step["from_variables"] = from_variables
    os.environ.update(
        APEX_WHEELS_PREPROCESSING=" ".join(flag for flag in compiler["hidden_flags"] if "-prefix-map=" in flag),
        APEX_WHEELS_STEP=json.dumps(step),
        **({"CCACHE_DEPEND": "1"} if listed else {}),
    )
    arguments = [*rest, "-c", source, "-o", os.path.relpath(output)]
    extra = dependencies.for_cache(f"{os.path.relpath(settings['scratch'])}/tmp/{os.getpid()}.d") if listed else []
    # Another cell may be compiling this very file. Waiting for its result is cheaper than doing it twice.
    turn = Path(settings["turns"], system.digest(key, rest)) if compiler["cache"] else None
    return ask_cache(settings, role, compiler, source, arguments, extra, turn)


def run_for_cmake(settings: Settings, program: str, arguments: list[str]) -> int:
    """CMake names the compiler itself, and its flags are left alone but for the CPU's."""
    probing = not {"CMakeTmp", "CMakeScratch"}.isdisjoint(Path.cwd().parts)
    leads_back_here = Path(program).parent == Path(settings["scratch"], "bin")
    _, arguments = habits.adapt(settings["scratch"], "cmake", arguments)
    arguments = arguments if probing else for_any_cpu(settings, arguments)
    source, name = only_source(arguments), Path(program).name
    if probing or leads_back_here or not source:
        os.execve(program, [program, *arguments], traced(settings))
    # CMake's HIP language calls clang++ itself, and may give it a .cpp file.
    for_gpu = source.endswith(_DEVICE_SUFFIXES) or any(word.startswith("--offload-arch") for word in arguments)
    role = "device" if name == "hipcc" or for_gpu else "host"
    step = Path(settings[role]["step"]).with_name(name)  # a cache tells C from C++ by the compiler's name
    with contextlib.suppress(FileExistsError):
        os.link(settings[role]["step"], step)
    from_variables = [word.replace(settings["scratch"], "") for word in flags_from_variables()]
    compiler = settings[role] | {
        "compiler": program,
        "step": str(step),
        "type": "clang" if name == "hipcc" or "clang" in name else "gcc",
        "identity": system.digest(settings[role]["identity"], settings["own_code"], name, from_variables),
    }
    os.environ["APEX_WHEELS_STEP"] = json.dumps({"role": role, "source": source, "as_given": True})
    return ask_cache(settings, role, compiler, source, [*arguments, *compiler["flags"]], [], None)


def ask_cache(
    settings: Settings,
    role: str,
    compiler: Settings,
    source: str,
    arguments: list[str],
    extra: list[str],
    turn: Path | None,
) -> int:
    """Wait for the file's turn, get the object from the cache or the compiler, and note the outcome."""
    scratch = settings["scratch"]
    note = Path(scratch, RUNNING, str(os.getpid()))
    note.write_text("")
    os.environ.update(
        APEX_WHEELS_COMPILER=compiler["compiler"],
        APEX_WHEELS_IDENTITY=compiler["identity"],
        APEX_WHEELS_NOTE=str(note),
        CCACHE_COMPILERTYPE=compiler["type"],
    )
    with system.locked(turn) if turn else contextlib.nullcontext():
        started = time.monotonic()
        if writes_an_object(arguments):
            command = [compiler["step"], *arguments, *extra]
            answer = cached.fetch(scratch, compiler["cache"], command, compiler["identity"], os.environ)
        else:
            code, peak_kib = system.spawn([compiler["compiler"], *arguments], env=traced(settings))
            answer = cached.Answer(code, peak_kib, ["compiled"], {})
        note.unlink()
    traces.tell_build(scratch, traces.as_records(scratch, answer.seen))
    record = {"source": source, "role": role, **describe(answer, started)}
    record |= {"directory": str(Path.cwd()), "command": [compiler["compiler"], *arguments]}
    system.append_line(Path(scratch, JOURNAL), json.dumps(record))
    return answer.code


def writes_an_object(arguments: list[str]) -> bool:
    """A build script that only tries the compiler may ask for text, or for no output at all."""
    output = arguments[arguments.index("-o") + 1] if "-o" in arguments[:-1] else "-"
    return output not in ("-", os.devnull) and _NO_OBJECT.isdisjoint(arguments)


def describe(answer: cached.Answer, started: float) -> dict[str, object]:
    def told(kind: str) -> list[str]:
        return sorted({event.removeprefix(kind) for event in answer.events if event.startswith(kind)})

    asked = not {"preprocessed", "cache_miss"}.isdisjoint(answer.events)
    return {
        "outcome": "hit" if "compiled" not in answer.events else "miss" if asked else "uncached",
        "code": answer.code,
        "peak_kib": answer.peak_kib,
        "seconds": round(time.monotonic() - max([started, *map(float, told("began:"))]), 2),  # without any wait
        "precompiled": "precompiled" in answer.events,
        "passes": told("pass:"),
        "whole": told("whole:"),  # why a HIP file was not split into passes
    }


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
