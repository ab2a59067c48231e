"""The GPU code of a wheel that was built here, for the person who tunes it. The wheel is only read."""

import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from apex_wheels.audit.kernel_diff import differing, stem
from apex_wheels.binary import elf
from apex_wheels.binary.gpu_code import TunedKernel
from apex_wheels.binary.window import Window
from apex_wheels.environment.tools import set_up
from apex_wheels.pipeline.journal import ASSEMBLY, LAST_GOOD
from apex_wheels.pipeline.stack import on_its_torch
from apex_wheels.plan.job import Job
from apex_wheels.system import process


@dataclass(frozen=True)
class KernelChange:
    library: str
    old: TunedKernel | None
    new: TunedKernel | None

    @property
    def kernel(self) -> TunedKernel:
        kernel = self.new or self.old
        assert kernel is not None
        return kernel

    @property
    def kind(self) -> str:
        if self.old is None:
            return "new"
        return "changed" if self.new else "removed"


@dataclass
class WheelKernels:
    by_library: dict[str, list[TunedKernel]] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)  # libraries that hold more than is listed

    @property
    def count(self) -> int:
        return len(self.changes_since(WheelKernels()))

    def changes_since(self, earlier: "WheelKernels") -> list[KernelChange]:
        return [KernelChange(*change) for change in differing(earlier.by_library, self.by_library)]


def kernels_in(job: Job, wheel: Path) -> WheelKernels:
    found = WheelKernels()
    for name, _, section in _libraries(job, wheel):
        kernels = list(job.toolchain.code.tuned_kernels(section))
        found.by_library[name] = list(filter(None, kernels))
        if not all(kernels):
            found.unread.add(stem(name))
    return found


def last_wheel(job: Job) -> Path | None:
    """The most recent audited wheel, which a failed build keeps aside."""
    return job.result.read().wheel or next((job.result.path / LAST_GOOD).glob("*.whl"), None)


def write_assembly(job: Job, wheel: Path) -> list[Path]:
    """Write one file for each library and target, and return their paths."""
    folder = job.result.path / ASSEMBLY
    sdk = set_up(on_its_torch(job)).sdk.home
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
    """Demangle the names, without parameters. A name stays as it is if c++filt is missing or cannot read it."""
    demangled = []
    program = shutil.which("c++filt")
    if names and program:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:  # too many for a command line
            print(*names, sep="\n", file=file, flush=True)
            demangled = process.run([program, "--no-params", f"@{file.name}"], check=False).stdout.splitlines()
    return dict(zip(names, demangled if len(demangled) == len(names) else names, strict=True))


def _libraries(job: Job, wheel: Path) -> Iterator[tuple[str, Path, Window]]:
    """Yield the name, a temporary copy and the GPU code of each library that has such code."""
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
