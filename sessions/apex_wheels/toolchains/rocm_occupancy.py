"""How many waves of a kernel one SIMD can hold. A code object does not say, so this follows clang's formula."""

import re
from typing import NamedTuple

from apex_wheels.binary.gpu_code import Kernel


class _Chip(NamedTuple):
    waves: int  # for each SIMD
    vgprs: int  # for each lane of a SIMD, in the chip's narrowest wave
    allocation_step: int  # vgprs are given out in multiples of this
    descriptor_step: int  # a descriptor counts vgprs in multiples of this
    lds_kib: int  # for four SIMDs
    barriers: int = 16  # for four SIMDs


_CHIPS = {
    r"gfx90[02469c8]": _Chip(10, 256, 4, 4, 64),
    r"gfx9(0a|4\d)": _Chip(8, 512, 8, 8, 64),
    r"gfx950": _Chip(8, 512, 8, 8, 160),
    r"gfx101\d": _Chip(20, 1024, 8, 8, 128, 32),
    r"gfx(103\d|110[23]|115[023])": _Chip(16, 1024, 16, 8, 128, 32),
    r"gfx(110[01]|1151|120[01])": _Chip(16, 1536, 24, 8, 128, 32),
    r"gfx125[01]": _Chip(16, 1024, 16, 16, 320),
}
_WAVES_BY_SGPRS = ((80, 10), (88, 9), (100, 8))  # only on gfx9 do sgprs limit the waves
_WGP_MODE = 1 << 29


def occupancy(kernel: Kernel, largest_workgroup: int, descriptor: bytes) -> int | None:
    """Waves for each SIMD, at the workgroup size that suits the kernel best. None for an unknown chip."""
    name = kernel.target.partition(":")[0]
    chip = next((chip for pattern, chip in _CHIPS.items() if re.fullmatch(pattern, name)), None)
    if chip is None:
        return None
    settings = int.from_bytes(descriptor[48:52], "little")  # COMPUTE_PGM_RSRC1
    # The descriptor may claim more registers than the code uses, as `amdgpu_waves_per_eu` makes it do.
    claimed = ((settings & 0x3F) + 1) * chip.descriptor_step
    by_vgprs = chip.vgprs // (_divide_up(claimed, chip.allocation_step) * chip.allocation_step)
    by_sgprs = chip.waves
    if name.startswith("gfx9"):
        by_sgprs = next((waves for most, waves in _WAVES_BY_SGPRS if kernel.sgprs <= most), 7)
    simds = 2 if re.match(r"gfx1(0|1|20)", name) and not settings & _WGP_MODE else 4  # as with -mcumode
    groups_by_lds = chip.lds_kib * 256 * simds // max(kernel.lds_bytes, 1)

    def waves_in_groups_of(waves: int) -> int:
        barriers = chip.barriers * simds // 4 if waves > 1 else groups_by_lds
        return waves * min(chip.waves * simds // waves, barriers, groups_by_lds)

    widest = _divide_up(largest_workgroup, kernel.wavefront_size)
    by_groups = _divide_up(max(waves_in_groups_of(1), waves_in_groups_of(widest)), simds)
    return max(min(chip.waves, by_vgprs, by_sgprs, by_groups), 1)


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
