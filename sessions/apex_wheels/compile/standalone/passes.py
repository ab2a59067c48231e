"""A HIP file is compiled once for the CPU and once for each GPU target. These passes can run and be cached apart.

The host pass embeds a placeholder for the GPU code, which makes it the same for every family. The device passes'
results are bundled with the commands that the compiler itself would use, and the bundle then replaces the placeholder.
clang's classic offload driver bundles machine code. Its new one takes bitcode, and makes machine code as it bundles.
"""

import collections
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from . import system

HOST = "host"
BUSY = 75  # the exit code of a pass that would have had to wait for another compiler
PLACEHOLDER = "gpu-code-placeholder"  # a file in the scratch folder
PLACEHOLDER_TEXT = b"The GPU code goes here: 5f0c1d7e9b3a4c68"
_TARGET = "--offload-arch="
_ANY_TARGET = "gfx90a"  # hipcc would ask the machine for one, and the host pass ignores it
# With these the compiler takes other steps, or writes more files.
_CHANGES_THE_STEPS = re.compile(
    r"-fgpu-rdc|-f(offload-)?lto.*|--?save-temps.*|-m(no-)?code-object-v.*|-f?(hip-)?emit-.*|-gsplit-dwarf.*|-M.*"
    r"|--(no-)?(offload|cuda|gpu-bundle)-(?!arch=|compress|new-driver).*|-fhipstdpar|--hipstdpar.*|-ftime-trace.*|-Xarch_gfx.*"
    r"|--amdgpu-target.*"
)
_EMBEDS = "-fcuda-include-gpubinary"  # names the file of GPU code that the host pass embeds
_BUNDLER = "clang-offload-bundler"
_PACKAGERS = ("llvm-offload-binary", "clang-offload-packager")  # the new driver's, since LLVM 22 and before


class CannotSplit(Exception):
    """Holds the flag that is in the way, or nothing if the compiler's steps are of an unknown kind."""


class Joining(NamedTuple):
    """The compiler's steps between its device passes and its host pass."""

    commands: list[list[str]]
    inputs: dict[str, str]  # the file that they expect of each target
    bundle: str  # the file that they make
    takes_bitcode: bool


def plan(command: list[str], from_variables: Sequence[str], folder: Path) -> Joining:
    """Ask the compiler what it would do. `command` lacks a source and an output."""
    obstacles = [*filter(_CHANGES_THE_STEPS.fullmatch, [*command, *from_variables])]
    obstacles += [word for word in from_variables if word.startswith(_TARGET)]
    if obstacles:
        raise CannotSplit(obstacles[0].partition("=")[0].split()[0])
    listing = folder / "steps"
    system.spawn([*command, "-###", "-c", "-x", "hip", os.devnull], listing, {**os.environ, "TMPDIR": str(folder)})
    lines = listing.read_text(errors="surrogateescape").splitlines()
    steps = [shlex.split(line) for line in lines if line.startswith(' "')]
    programs = [Path(step[0]).name for step in steps]
    first = next((at for at, program in enumerate(programs) if program.startswith((_BUNDLER, *_PACKAGERS))), None)
    if first is None or _EMBEDS not in steps[-1]:
        raise CannotSplit
    *commands, host_pass = steps[first:]
    takes_bitcode = programs[first].startswith(_PACKAGERS)
    files = _packager_inputs(steps[first]) if takes_bitcode else _bundler_inputs(steps[first])
    by_features = {frozenset(target.split(":")): file for target, file in files}  # clang sorts a target's features
    targets = names(command)[:-1]
    inputs = {target: by_features.get(frozenset(target.split(":")), "") for target in targets}
    if not all(inputs.values()) or len(inputs) != len(files):
        raise CannotSplit
    bundle = host_pass[host_pass.index(_EMBEDS) + 1]
    return Joining(commands, inputs, bundle, takes_bitcode)


def _bundler_inputs(step: list[str]) -> list[tuple[str, str]]:
    targets = [target for word in step if word.startswith("-targets=") for target in word.split(",")]
    files = [word.removeprefix("-input=") for word in step if word.startswith("-input=")]
    pairs = zip(targets, files, strict=False)
    return [(re.sub(r".*amdhsa-+", "", target), file) for target, file in pairs if file != os.devnull]


def _packager_inputs(step: list[str]) -> list[tuple[str, str]]:
    images = (re.match(r"--image=file=([^,]+),.*\barch=([^,]+)", word) for word in step)
    return [(image[2], image[1]) for image in images if image]


def names(arguments: Sequence[str]) -> list[str]:
    """The passes of a command: one for each target, and the host's last."""
    return [*dict.fromkeys(word.removeprefix(_TARGET) for word in arguments if word.startswith(_TARGET)), HOST]


def without_targets(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if not word.startswith((_TARGET, "--offload-compress"))]


def choosing(name: str) -> list[str]:
    """The flags that limit a command without targets to one pass."""
    return ["--cuda-host-only", _TARGET + _ANY_TARGET] if name == HOST else ["--cuda-device-only", _TARGET + name]


def writing(name: str, bitcode: bool = False) -> list[str]:
    """The flags that make a pass write what `join` expects."""
    embed = ["-Xclang", _EMBEDS, "-Xclang", f"../{PLACEHOLDER}"]
    device = ["--no-gpu-bundle-output", *(["-emit-llvm"] if bitcode else [])]
    # A flag that only another pass uses must not fail this one under -Werror.
    return ["-Wno-unused-command-line-argument", *(embed if name == HOST else device)]


def run_all(todo: list[str], run: Callable[[str, bool], int], slots: Path, jobs: int) -> tuple[str, int] | None:
    """Run the passes in the caller's job slot, and in any that nobody else wants. Returns the first failure.

    `run` gets a pass's name, and whether it may wait for another compiler.
    """
    pending = collections.deque((name, False) for name in todo)
    failures: list[tuple[str, int]] = []

    def run_next() -> None:
        try:
            name, wait = pending.popleft()
        except IndexError:
            return
        code = run(name, wait)
        if code == BUSY and not wait:
            pending.append((name, True))
        elif code:
            failures.append((name, code))

    def assist() -> None:
        while pending and not failures:
            with system.spare_slot(slots, jobs) as held:
                if held:
                    run_next()
            time.sleep(0.02)

    assistants = [threading.Thread(target=assist) for _ in range(min(jobs, len(todo)) - 1)]
    for assistant in assistants:
        assistant.start()
    while not failures and (pending or any(assistant.is_alive() for assistant in assistants)):
        if pending:
            run_next()
        else:
            time.sleep(0.005)  # an assistant may still put its pass back
    for assistant in assistants:
        assistant.join()
    return failures[0] if failures else None


def join(joining: Joining, objcopy: str, folder: Path, output: str) -> int:
    """Make one object of the NAME.o that `folder` holds for each pass. Returns an exit code."""
    host = folder / f"{HOST}.o"
    if PLACEHOLDER_TEXT not in host.read_bytes():  # the file has no kernel
        shutil.copyfile(host, output)
        return 0
    for target, expected in joining.inputs.items():
        shutil.move(folder / f"{target}.o", expected)
    replace_placeholder = [objcopy, f"--update-section=.hip_fatbin={joining.bundle}", str(host), output]
    for command in [*joining.commands, replace_placeholder]:
        code, _ = system.spawn(command)
        if code:
            return code
    return 0
