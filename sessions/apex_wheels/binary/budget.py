"""Limits on the time and memory that reading one wheel may take."""

from apex_wheels.binary.window import Malformed
from apex_wheels.system.model import Model

_MIB = 2**20


class Limits(Model):
    entries: int = 100_000
    directory_bytes: int = 16 * _MIB  # the zip's list of entries
    unpacked_bytes: int = 32_768 * _MIB  # a ROCm torch with its libraries inside fits
    expansion: int = 100  # unpacked size over packed size, once past `expansion_free_bytes`
    expansion_free_bytes: int = 256 * _MIB
    text_bytes: int = 32 * _MIB  # all that is read as text: dist-info, and the sources of JIT ops
    parsed_bytes: int = 2 * _MIB  # METADATA, WHEEL, and all op builders together
    table_bytes: int = 128 * _MIB  # one ELF table
    records: int = 500_000  # ELF sections and needs, bundles and their entries, and #includes, together
    verified_bundle_bytes: int = 512 * _MIB  # compressed bundles past this have only their target lists read
    unpacked_bundle_bytes: int = 4096 * _MIB
    # Past either of these, kernels are left unlisted, so that the report can still be stored and read.
    kernels: int = 100_000
    kernel_name_bytes: int = 24 * _MIB


LIMITS = Limits()


class Budget:
    """Counts the work done for all files of one wheel, and raises `Malformed` when it passes a limit."""

    def __init__(self) -> None:
        self.limits = LIMITS
        self.unverified = 0  # compressed bundles whose checksum was not verified
        self._records = self._text = self._unpacked = self._verified = self._kernels = self._kernel_names = 0

    def add_records(self, records: int) -> None:
        self._records += records
        if self._records > self.limits.records:
            raise Malformed(f"it is past the limit of {self.limits.records:,} sections, needs, bundles and includes")

    def add_text(self, size: int) -> None:
        self._text += size
        if self._text > self.limits.text_bytes:
            raise Malformed(f"its metadata and JIT sources are past the limit of {self.limits.text_bytes:,} bytes")

    def check_parsable(self, size: int, what: str) -> None:
        """A parser's tree takes far more time and memory than the text does."""
        if size > self.limits.parsed_bytes:
            raise Malformed(f"{what} is past the limit of {self.limits.parsed_bytes:,} bytes")

    def add_unpacked(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > self.limits.unpacked_bundle_bytes:
            raise Malformed(f"its GPU code unpacks past the limit of {self.limits.unpacked_bundle_bytes:,} bytes")

    def may_verify(self, size: int) -> bool:
        if self._verified + size > self.limits.verified_bundle_bytes:
            self.unverified += 1
            return False
        self._verified += size
        return True

    def may_list(self, kernel_name: str) -> bool:
        self._kernels += 1
        self._kernel_names += len(kernel_name)
        return self._kernels <= self.limits.kernels and self._kernel_names <= self.limits.kernel_name_bytes
