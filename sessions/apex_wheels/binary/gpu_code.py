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
    """With what takes too long to work out for every audit."""

    agprs: int  # those of the `vgprs` that are accumulation registers
    occupancy: int | None  # waves for each SIMD; None on a chip whose limits are not known
    digest: str  # of its code, wherever that lies


@dataclass(frozen=True)
class Bundle:
    """The GPU code of one source file."""

    targets: frozenset[str]  # those with code; an empty entry is none
    compressed: bool
    kernels: tuple[Kernel, ...] = ()
    kernels_listed: bool = False  # for all of its targets
    empty_kernels: tuple[Kernel, ...] = ()  # those with no instruction that reads, computes or writes


@dataclass(frozen=True)
class Provider:
    """Libraries that a wheel may need without holding them. Each pattern must match a whole name."""

    kind: Literal["system", "torch", "runtime"]
    names: tuple[str, ...]
    symbols: str | None = None  # what may live in one that cannot be read

    def supplies(self, soname: str) -> bool:
        return any(re.fullmatch(name, soname) for name in self.names)


class GpuCode(abc.ABC):
    section: str  # of a host library. The linker lays one bundle for each source file there, end to end
    other_sections: str  # a pattern for those that only count towards the size of the GPU code
    target_prefixes: tuple[str, ...]  # of native and of intermediate code
    providers: tuple[Provider, ...]
    library_folders: tuple[str, ...]  # of the SDK
    headers: tuple[str, ...]  # patterns for the SDK's own
    packages: str = "(?!)"  # a pattern for the normalised names of Python packages that serve only these GPUs
    borrowed_names: tuple[str, ...] = ()  # words that ports to other GPUs keep in the names of their files
    figures_advice = ""  # where to get the kernels' figures, if `tuned_kernels` cannot read them

    @abc.abstractmethod
    def bundles(self, section: Window, budget: Budget) -> Iterator[Bundle]:
        """Walks them by their own sizes: a search for the magic would also find it inside a payload."""

    def tuned_kernels(self, section: Window) -> Iterator[TunedKernel | None]:
        """Of a library that was built here. None stands for some that cannot be read."""
        yield None

    def disassemble(self, library: Path, section: Window, sdk: Path) -> Iterator[tuple[str, str]]:
        """Pieces of the assembly of a library that was built here, each with its target. Files may be put beside it."""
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
