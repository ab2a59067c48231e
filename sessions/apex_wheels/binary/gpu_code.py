"""What the audit must know of a vendor: how its GPU code lies in a library, and what its runtime supplies."""

import abc
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from apex_wheels.binary.budget import Budget
from apex_wheels.binary.window import Window
from apex_wheels.system.errors import StageFailed


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str  # mangled
    target: str
    wavefront_size: int
    vgprs: int
    sgprs: int
    spills: int  # of both kinds of register
    scratch_bytes: int  # for each lane
    lds_bytes: int  # for each workgroup


@dataclass(frozen=True, slots=True)
class TunedKernel(Kernel):
    """A kernel with the figures that take too long to work out in every audit."""

    agprs: int  # those of the `vgprs` that are accumulation registers
    occupancy: int | None  # waves for each SIMD; None on a chip whose limits are not known
    digest: str  # of its code; it stays the same when the code only moves


@dataclass(frozen=True)
class Bundle:
    """The GPU code of one source file."""

    targets: frozenset[str]  # only those whose entry is not empty
    compressed: bool
    kernels: tuple[Kernel, ...] = ()
    kernels_listed: bool = False  # whether `kernels` is complete
    empty_kernels: tuple[Kernel, ...] = ()  # those with no instruction that reads, computes or writes


@dataclass(frozen=True)
class Provider:
    """Libraries that a wheel may need without holding them. Each pattern must match a whole name."""

    kind: Literal["system", "torch", "runtime"]
    names: tuple[str, ...]
    symbols: str | None = None  # a pattern for what they may define, used where they are absent

    def supplies(self, soname: str) -> bool:
        return any(re.fullmatch(name, soname) for name in self.names)


class GpuCode(abc.ABC):
    section: str  # the ELF section in which the linker lays the bundles end to end
    other_sections: str  # a pattern for sections that only count towards the size of the GPU code
    target_prefixes: tuple[str, ...]  # of native and of intermediate code
    providers: tuple[Provider, ...]
    library_folders: tuple[str, ...]  # of the SDK
    headers: tuple[str, ...]  # patterns for the SDK's own
    packages: str = "(?!)"  # a pattern for the normalised names of Python packages that serve only these GPUs
    borrowed_names: tuple[str, ...] = ()  # words that ports to other GPUs keep in the names of their files
    figures_advice = ""  # where to get the kernels' figures, if `tuned_kernels` cannot read them

    @abc.abstractmethod
    def bundles(self, section: Window, budget: Budget) -> Iterator[Bundle]:
        """Step from each bundle to the next by its size, since the magic bytes may also occur inside one."""

    def tuned_kernels(self, section: Window) -> Iterator[TunedKernel | None]:
        """The kernels of a library that was built here. Yields None for code that cannot be read."""
        yield None

    def disassemble(self, library: Path, section: Window, sdk: Path) -> Iterator[tuple[str, str]]:
        """Yields a target and a piece of its assembly. It may write temporary files beside `library`."""
        raise StageFailed("No disassembler is known for this vendor's GPU code.", "Leave out --keep-assembly.")

    def canonical(self, target: str) -> str:
        return target

    def is_native(self, target: str) -> bool:
        """False for intermediate code, which is only a fall-back."""
        return True

    def fall_back(self, target: str) -> str:
        """The name of the intermediate code that may come with a target."""
        return target

    @abc.abstractmethod
    def wave_sizes(self, target: str) -> Collection[int]:
        """The numbers of lanes that the hardware can run in step."""
