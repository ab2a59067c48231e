"""The facts about one host library in a wheel."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from apex_wheels.audit.report import Kind
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.elf import Elf, Linkage
from apex_wheels.binary.gpu_code import Bundle, Kernel
from apex_wheels.binary.window import Window
from apex_wheels.toolchains import TOOLCHAINS, Toolchain

_BY_SECTION = {toolchain.code.section: toolchain for toolchain in TOOLCHAINS}
_DEVICE_SECTION = re.compile("|".join(f"{re.escape(t.code.section)}|{t.code.other_sections}" for t in TOOLCHAINS))
_DEBUG_SECTION = re.compile(r"\.z?debug.*|\.symtab|\.strtab|\.gdb_index|\.gnu_debugdata")
_EXTENSION = re.compile(r"([^.]+)(?:\.[^.]+)?\.so")
_ENTRY_POINTS = ("PyInit_", "PyModExport_")
# What TORCH_LIBRARY, RegisterOperators and STABLE_TORCH_LIBRARY call.
_OP_REGISTRARS = ("_ZN5torch7Library", "_ZN3c1017RegisterOperators", "aoti_torch_library_init")


@dataclass(frozen=True)
class Binary:
    path: str
    machine: str
    linkage: Linkage
    has_sections: bool
    executable_stack: bool
    cpu_level: str | None  # beyond what every CPU of its kind has
    bundles: tuple[Bundle, ...]
    vendors: dict[str, Toolchain]  # of each target
    code_elsewhere: bool  # the GPU section is only a placeholder
    entry_points: frozenset[str]  # the modules whose PyInit_ function it has
    registers_ops: bool
    imports: dict[str, str | None]
    exports: frozenset[str]

    @classmethod
    def read(cls, path: str, elf: Elf, budget: Budget, *, symbols: bool) -> "Binary":
        """`path` is its name in the wheel. Symbols take much memory, so they are kept only if `symbols`."""
        linkage, imports, exports = elf.linkage(), elf.imports(), elf.exports()
        modules = frozenset(name.partition("_")[2] for name in exports if name.startswith(_ENTRY_POINTS))
        for records in (elf.sections, linkage.needed, linkage.search_paths, linkage.versions, modules):
            budget.add_records(len(records))
        gpu_sections = [section for section in elf.sections if section.name in _BY_SECTION]
        bundles, vendors = [], {}
        for section in gpu_sections:
            vendor = _BY_SECTION[section.name]
            for bundle in vendor.code.bundles(section.content, budget):
                bundles.append(bundle)
                vendors.update(dict.fromkeys(bundle.targets, vendor))
        return cls(
            path=path,
            machine=elf.machine,
            linkage=linkage,
            has_sections=bool(elf.sections),
            executable_stack=elf.needs_executable_stack(),
            cpu_level=elf.cpu_level(),
            bundles=tuple(bundles),
            vendors=vendors,
            code_elsewhere=any(not section.content.size for section in gpu_sections),
            entry_points=modules,
            registers_ops=any(name.startswith(_OP_REGISTRARS) for name in imports),
            imports=imports if symbols else {},
            exports=exports if symbols else frozenset(),
        )

    @classmethod
    def from_file(cls, path: str, file: Path, budget: Budget | None = None) -> "Binary":
        """Read an unpacked library, without its symbols."""
        with file.open("rb") as stream:
            return cls.read(path, Elf(Window.whole(stream)), budget or Budget(), symbols=False)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def module(self) -> str:
        """What Python would import it as, going by its path; empty if nothing."""
        match = _EXTENSION.fullmatch(self.name)
        return ".".join([*self.path.split("/")[:-1], match[1]]) if match else ""

    @property
    def targets(self) -> frozenset[str]:
        return frozenset(self.vendors)

    @property
    def partial_targets(self) -> frozenset[str]:
        """The targets that only some bundles have. On those GPUs, the kernels of the other bundles fail."""
        native = frozenset(target for target, vendor in self.vendors.items() if vendor.code.is_native(target))
        return native - native.intersection(*(bundle.targets for bundle in self.bundles))

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(kernel for bundle in self.bundles for kernel in bundle.kernels)

    @property
    def all_kernels_listed(self) -> bool:
        return not self.code_elsewhere and all(bundle.kernels_listed for bundle in self.bundles)

    @property
    def toolchains(self) -> set[Toolchain]:
        return set(self.vendors.values())


def size_by_kind(elf: Elf, size: int) -> dict[Kind, int]:
    if elf.is_gpu_code:
        return {"device": size}
    device = sum(section.content.size for section in elf.sections if _DEVICE_SECTION.fullmatch(section.name))
    debug = sum(section.content.size for section in elf.sections if _DEBUG_SECTION.fullmatch(section.name))
    return {"device": device, "host": size - device - debug, "debug": debug}
