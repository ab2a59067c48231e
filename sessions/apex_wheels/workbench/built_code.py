"""The GPU code of a wheel that was built here, for the person who tunes it. The wheel is only read."""

import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.audit.kernel_diff import stem
from apex_wheels.binary import elf
from apex_wheels.binary.gpu_code import TunedKernel
from apex_wheels.binary.window import Window
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.journal import ASSEMBLY, LAST_GOOD
from apex_wheels.pipeline.stack import on_its_torch
from apex_wheels.plan.job import Job
from apex_wheels.system import process


@dataclass
class WheelKernels:
    by_library: dict[str, list[TunedKernel]] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)  # libraries that hold more than is listed


def kernels_in(job: Job, wheel: Path) -> WheelKernels:
    found = WheelKernels()
    for name, _, section in _libraries(job, wheel):
        kernels = list(job.toolchain.code.tuned_kernels(section))
        found.by_library[name] = list(filter(None, kernels))
        found.unread |= set() if all(kernels) else {stem(name)}
    return found


def last_wheel(job: Job) -> Path | None:
    """That of the last build which got as far as an audited wheel."""
    return job.result.read().wheel or next((job.result.path / LAST_GOOD).glob("*.whl"), None)


def write_assembly(job: Job, wheel: Path) -> list[Path]:
    """One file for each library and target."""
    folder, sdk = job.result.path / ASSEMBLY, set_up(on_its_torch(job)).sdk.home
    shutil.rmtree(folder, ignore_errors=True)
    written = set()
    for name, library, section in _libraries(job, wheel):
        for target, text in job.toolchain.code.disassemble(library, section, sdk):
            # CI services refuse an artifact with a colon in its name.
            path = folder / f"{stem(name)}.{target.replace(':', '_')}.s"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
            written.add(path)
    return sorted(written)


def readable_names(names: Collection[str]) -> dict[str, str]:
    """As in the source, without parameters. A name stays mangled where c++filt is missing or cannot read it."""
    said = []
    if names and (program := shutil.which("c++filt")):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:  # too many for a command line
            print(*names, sep="\n", file=file, flush=True)
            said = process.run([program, "--no-params", f"@{file.name}"], check=False).stdout.splitlines()
    return dict(zip(names, said if len(said) == len(names) else names, strict=True))


def _libraries(job: Job, wheel: Path) -> Iterator[tuple[str, Path, Window]]:
    """Each one with GPU code: its path in the wheel, a copy that lasts until the next is asked for, and that code."""
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as scratch:
        for name in archive.namelist():
            with archive.open(name) as member:
                if member.read(len(elf.MAGIC)) != elf.MAGIC:
                    continue
            copy = Path(archive.extract(name, scratch))
            with copy.open("rb") as file:
                for section in elf.Elf(Window.whole(file)).sections:
                    if section.name == job.toolchain.code.section:
                        yield name, copy, section.content
            copy.unlink()
