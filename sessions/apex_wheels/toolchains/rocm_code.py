"""AMD's code in a wheel: clang's offload bundles, the kernels in them, and the libraries that they need."""

import hashlib
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import asdict
from operator import index
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import zstandard

from apex_wheels.binary.budget import LIMITS, Budget
from apex_wheels.binary.elf import Elf
from apex_wheels.binary.gpu_code import Bundle, GpuCode, Kernel, Provider, TunedKernel
from apex_wheels.binary.window import Malformed, Window, spooled_file
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.toolchains.rocm_image import Image
from apex_wheels.toolchains.rocm_occupancy import occupancy

PLAIN_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"

# After the magic, version and method: the total size (from version 2 on), the unpacked size and a truncated MD5.
_COMPRESSED_HEADERS = {1: ("<I8s", 20), 2: ("<II8s", 24), 3: ("<QQ8s", 32)}
_ZLIB, _ZSTD = 0, 1
_FEED_BYTES = 1024  # neither decompressor can make more than 32 MiB of this
_TABLE_BYTES = 2**16  # a bundle's list of entries; one takes about 60 bytes
_PROCESSOR = re.compile(r"-((?:gfx\d|sm_\d|amdgcnspirv).*)")
_METADATA_NOTE = 32
_METADATA_KEYS = 16
_KERNEL_BYTES = 2**18  # of metadata; a kernel takes about 1 kB
_EMPTY_BYTES = 64  # an empty kernel is no larger
_FLOW_CONTROL = re.compile(rb"(..[\x80-\xff]\xbf)+", re.DOTALL)  # the encoding SOPP, in every generation
_CORRUPT = "a code object's metadata is corrupt"
_LLVM_FOLDERS = ("lib/llvm/bin", "llvm/bin", "bin")
# The heading, and each line's address and encoding, which would make all lines differ between two builds.
_NOT_ASSEMBLY = re.compile(r"\A\ncode-object:.*\n\n.*\n| *// [0-9A-F]{12}:.*")


class _Entry(NamedTuple):
    """Where one target's code object lies in its bundle."""

    target: str
    offset: int
    size: int


class RocmCode(GpuCode):
    section = ".hip_fatbin"
    other_sections = r"\.llvm\.offloading|__CLANG_OFFLOAD_BUNDLE__.*"
    target_prefixes = ("gfx", "amdgcn")
    providers = (
        Provider("torch", (r"lib(c10|torch)_hip\.so", r"lib(caffe2_nvrtc|torch_rocshmem)\.so")),
        Provider(
            "runtime",
            (
                r"lib(amdhip64|amd_comgr|amd_smi|hsa-runtime64|hiprtc|MIOpen|rccl|roctx64|roctracer64)\.so[.\d]*",
                r"lib(hip|roc)(blas|blaslt|decode|fft|file|jpeg|rand|shmem|solver|sparse|sparselt)\.so[.\d]*",
                r"lib(rocm_smi64|rocm-core|rocm-openblas|rocm_sysdeps_\w+|rocprofiler-[\w-]+)\.so[.\d]*",
                r"lib(aotriton_v2|hipdnn_backend)\.so[.\d]*",
            ),
            r"_*(hip|roc|hsa_|amd|miopen|nccl).*|_Z[A-Z]*\d+(hip|roc).*",
        ),
    )
    packages = r"rocm(-.*)?|amdsmi|amd-(torch|aiter).*|hip-python.*|.*-rocm(-[-0-9]+)?"
    library_folders = ("lib", "lib64", "lib/host-math/lib", "lib/rocm_sysdeps/lib", "lib/llvm/lib")
    headers = (
        r"(hip\w*|roc\w*|rccl|miopen|hsa)/.*|rccl\.h",
        r"(hip(blas|blaslt|fft|rand|solver|sparse)|roc(blas|rand|solver|sparse))(_\w+)?\.h",
    )

    def bundles(self, section: Window, budget: Budget) -> Iterator[Bundle]:
        for content, entries, compressed in _opened_bundles(section, budget):
            yield self._bundle(content, entries, budget, compressed=compressed)

    def tuned_kernels(self, section: Window) -> Iterator[TunedKernel | None]:
        for target, code in self._code_objects(section):
            try:
                image = Image(Elf(code))
                for facts in _metadata(code):
                    kernel = _kernel(facts, target)
                    largest_workgroup = facts.get(".max_flat_workgroup_size", 1024)
                    waves = occupancy(kernel, largest_workgroup, image.descriptor(kernel.name))
                    agprs, digest = facts.get(".agpr_count", 0), image.digest(kernel.name)
                    yield TunedKernel(**asdict(kernel), agprs=agprs, occupancy=waves, digest=digest)
            except Malformed:
                yield None

    def disassemble(self, library: Path, section: Window, sdk: Path) -> Iterator[tuple[str, str]]:
        objdump = llvm_program(sdk, "llvm-objdump")
        if objdump is None:
            raise StageFailed(f"{sdk} has no {_LLVM_FOLDERS[0]}/llvm-objdump.", "Install ROCm's LLVM tools there.")
        for target, code in self._code_objects(section):  # llvm-objdump misreads some compressed bundles
            library.with_name("code-object").write_bytes(code.peek(0, code.size))
            command = [str(objdump), "-d", "--demangle", "--symbolize-operands", "--no-leading-addr", "code-object"]
            yield target, _NOT_ASSEMBLY.sub("", process.run(command, cwd=library.parent).stdout)

    def _code_objects(self, section: Window) -> Iterator[tuple[str, Window]]:
        budget = Budget()  # this library was built here, so all its bundles are unpacked in full
        budget.limits = budget.limits.changed(verified_bundle_bytes=sys.maxsize, unpacked_bundle_bytes=sys.maxsize)
        for content, entries, _ in _opened_bundles(section, budget):
            for target, start, size in entries:
                yield self.canonical(target), content.part(start, size, "a code object")

    def canonical(self, target: str) -> str:
        """Features are in any order, and clang sorts them."""
        processor, *features = target.split(":")
        return ":".join([processor, *sorted(features)])

    def wave_sizes(self, target: str) -> Collection[int]:
        if re.match(r"gfx[6-9]", target):
            return (64,)
        return (32,) if re.match(r"gfx12-?5", target) else (32, 64)

    def _bundle(self, content: Window, entries: list[_Entry], budget: Budget, *, compressed: bool) -> Bundle:
        kernels, empty, listed = [], [], True
        for target, start, size in entries:
            try:
                code = content.part(start, size, "a code object")
                empty_names = _empty_functions(Elf(code))
                for facts in _metadata(code):
                    kernel = _kernel(facts, self.canonical(target))
                    if not budget.may_list(kernel.name):
                        listed = False
                        break
                    kernels.append(kernel)
                    if kernel.name in empty_names:
                        empty.append(kernel)
            except Malformed:  # SPIR-V, bitcode, or a bundle of which only the start was unpacked
                listed = False
        targets = frozenset(self.canonical(entry.target) for entry in entries)
        return Bundle(targets, compressed, tuple(kernels), listed, tuple(empty))


def llvm_program(sdk: Path, name: str) -> Path | None:
    paths = (sdk / folder / name for folder in _LLVM_FOLDERS)
    return next(filter(Path.is_file, paths), None)


def _opened_bundles(section: Window, budget: Budget) -> Iterator[tuple[Window, list[_Entry], bool]]:
    """Yields each bundle's content, its entries and whether it was compressed. The content lasts for one turn."""
    offset = section.skip_zeros(0)
    while offset < section.size:
        rest = section.rest(offset)
        if rest.peek(0, len(COMPRESSED_MAGIC)) == COMPRESSED_MAGIC:
            with spooled_file() as copy:
                unpacked_size, size = _decompress(rest, copy, budget)
                unpacked = Window.whole(copy)
                entries, _ = _read_entries(unpacked, unpacked_size, budget)
                yield unpacked, entries, True
        else:
            entries, size = _read_entries(rest, rest.size, budget)
            yield rest, entries, False
        offset = section.skip_zeros(offset + size)


def _read_entries(table: Window, available: int, budget: Budget) -> tuple[list[_Entry], int]:
    """The code objects and the size of a bundle that starts with `table` and may be `available` bytes long."""
    magic, count = table.unpack("<24sQ", 0, "an offload bundle")
    if magic != PLAIN_MAGIC:
        raise Malformed("its GPU section holds something that is no offload bundle")
    table = table.part(0, min(table.size, _TABLE_BYTES), "an offload bundle")
    entries, position, end = [], 32, 0
    budget.add_records(1)
    for _ in range(count):
        budget.add_records(1)
        start, size, length = table.unpack("<QQQ", position, "an offload bundle's list of targets")
        name = table.read(position + 24, length, "an offload bundle's list of targets").decode(errors="replace")
        position += 24 + length
        if not size:
            continue
        end = max(end, start + size)
        if end > available:
            raise Malformed(f"the code for {name[:80]!r} is cut short")
        if not name.startswith("host-"):
            processor = _PROCESSOR.search(name)
            entries.append(_Entry(processor[1] if processor else name, start, size))
    if sum(entry.size for entry in entries) > end:
        raise Malformed("the code objects of an offload bundle overlap")
    return entries, max(end, position)


def _decompress(rest: Window, copy: IO[bytes], budget: Budget) -> tuple[int, int]:
    """Unpack all of a bundle or, past the allowance, its start. Returns its unpacked and packed sizes."""
    what = "a compressed offload bundle"
    version, method = rest.unpack("<HH", 4, what)
    if version not in _COMPRESSED_HEADERS or method not in (_ZLIB, _ZSTD):
        raise Malformed(f"{what} has version {version} and method {method}, which this release cannot read")
    layout, header_size = _COMPRESSED_HEADERS[version]
    if version == 1:  # it does not state its packed size, so only unpacking it finds its end
        size, digest = rest.unpack(layout, 8, what)
        packed_size, whole = rest.size, True
    else:
        packed_size, size, digest = rest.unpack(layout, 8, what)
        whole = budget.may_verify(size)
    payload = rest.part(header_size, packed_size - header_size, what)

    stream = zlib.decompressobj() if method == _ZLIB else zstandard.ZstdDecompressor().decompressobj()
    checksum = hashlib.md5(usedforsecurity=False)
    consumed = produced = 0
    while not stream.eof and (whole or produced < _TABLE_BYTES):
        piece = payload.peek(consumed, _FEED_BYTES)
        if not piece:
            raise Malformed(f"{what} is cut short")
        try:
            output = stream.decompress(piece)
        except (zlib.error, zstandard.ZstdError) as error:
            raise Malformed(f"{what} does not unpack ({error})") from None
        consumed += len(piece)
        produced += len(output)
        if produced > size:
            raise Malformed(f"{what} unpacks to more than it declares")
        budget.add_unpacked(len(output))
        checksum.update(output)
        copy.write(output)
    if stream.eof and (produced != size or checksum.digest()[:8] != digest):
        raise Malformed(f"{what} does not match its checksum")
    if version == 1:
        packed_size = header_size + consumed - len(stream.unused_data)
    return size, packed_size


def _empty_functions(code: Elf) -> set[str]:
    """The names of the functions whose instructions only end, wait, trap or branch."""
    text = next((section for section in code.sections if section.name == ".text"), None)
    if text is None:
        return set()
    empty = set()
    for symbol in code.definitions():
        offset = symbol.address - text.address
        is_small_function = symbol.size <= _EMPTY_BYTES and 0 <= offset < text.content.size
        if is_small_function and _FLOW_CONTROL.fullmatch(text.content.peek(offset, symbol.size)):
            empty.add(symbol.name)
    return empty


def _metadata(code: Window) -> Iterator[dict[str, Any]]:
    """Yields the facts of each kernel, from the MessagePack note that LLVM's AMDGPUUsage describes."""
    note = next(Elf(code).notes(b"AMDGPU", _METADATA_NOTE), None)
    if note is None or note.size > LIMITS.table_bytes:
        raise Malformed("a code object has no metadata that can be read")
    unpacker = msgpack.Unpacker(max_buffer_size=LIMITS.table_bytes)

    def next_value() -> Any:
        start = unpacker.tell()
        unpacker.skip()  # a value takes far more memory than its bytes, so it is measured first
        return msgpack.unpackb(note.peek(start, min(unpacker.tell() - start, _KERNEL_BYTES)))

    try:
        unpacker.feed(note.peek(0, note.size))
        for _ in range(min(unpacker.read_map_header(), _METADATA_KEYS)):
            if next_value() != "amdhsa.kernels":
                unpacker.skip()
                continue
            for _ in range(unpacker.read_array_header()):
                yield next_value()
    except (msgpack.UnpackException, ValueError, TypeError):
        raise Malformed(_CORRUPT) from None


def _kernel(facts: dict[str, Any], target: str) -> Kernel:
    try:
        return Kernel(
            name=str(facts[".name"]),
            target=target,
            wavefront_size=index(facts[".wavefront_size"]),
            vgprs=index(facts[".vgpr_count"]),
            sgprs=index(facts[".sgpr_count"]),
            spills=index(facts.get(".vgpr_spill_count", 0) + facts.get(".sgpr_spill_count", 0)),
            scratch_bytes=index(facts[".private_segment_fixed_size"]),
            lds_bytes=index(facts[".group_segment_fixed_size"]),
        )
    except (TypeError, KeyError):
        raise Malformed(_CORRUPT) from None
