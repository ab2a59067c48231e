"""The facts about one host library in a wheel."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from apex_wheels.audit.report import Kind
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.elf import Elf, Linkage
from apex_wheels.binary.gpu_code import Bundle, Kernel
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
        linkage, imports, exports = elf.linkage(), elf.imports(), elf.exports()
        modules = frozenset(name.partition("_")[2] for name in exports if name.startswith(_ENTRY_POINTS))
        budget.count(sum(map(len, (elf.sections, linkage.needed, linkage.search_paths, linkage.versions, modules))))
        sections = [(_BY_SECTION[part.name], part.content) for part in elf.sections if part.name in _BY_SECTION]
        bundles = [(vendor, bundle) for vendor, content in sections for bundle in vendor.code.bundles(content, budget)]
        return cls(
            path=path,
            machine=elf.machine,
            linkage=linkage,
            has_sections=bool(elf.sections),
            executable_stack=elf.needs_executable_stack(),
            cpu_level=elf.cpu_level(),
            bundles=tuple(bundle for _, bundle in bundles),
            vendors={target: vendor for vendor, bundle in bundles for target in bundle.targets},
            code_elsewhere=any(not content.size for _, content in sections),
            entry_points=modules,
            registers_ops=any(name.startswith(_OP_REGISTRARS) for name in imports),
            imports=imports if symbols else {},
            exports=exports if symbols else frozenset(),
        )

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
        """Kernels from the other bundles fail on these GPUs."""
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
