"""The state of the GPU between checks: whether it still computes, and whether it has memory to spare."""

_GIB = 2**30
_USABLE_SHARE = 0.9  # the rest is left to the driver and to other programs


def computes(device: str) -> str:
    import torch

    numbers = torch.arange(100).to(device, torch.float32)
    total = float((numbers * numbers).sum())
    if total != sum(number * number for number in range(100)):
        raise AssertionError(f"the squares of 0 to 99 add up to {total} on {device}")
    return device


def trouble(device: str, thorough: bool) -> str:
    """What a check left behind. A broken graph capture shows only in the generator and in the allocator."""
    import torch

    try:
        torch.cuda.synchronize()
        computes(device)
        if thorough:
            torch.rand(1, device=device)
            torch.cuda.empty_cache()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def times_out_of_memory() -> int:
    """The allocator's own count, which does not depend on what an op makes of the error."""
    import torch

    return int(torch.cuda.memory_stats().get("num_ooms", 0))


def allocated_bytes() -> int:
    import torch

    return int(torch.cuda.memory_stats().get("allocated_bytes.all.current", 0))


def can_hold(gibibytes: float) -> bool:
    import torch

    return bool(gibibytes * _GIB <= _USABLE_SHARE * torch.cuda.mem_get_info()[1])


def claim(gibibytes: float, device: str) -> None:
    """Take the memory into torch's pool in one piece, so that two tests on one GPU do not each get half."""
    import torch

    torch.cuda.empty_cache()
    if gibibytes * _GIB > _USABLE_SHARE * torch.cuda.mem_get_info()[0]:
        raise MemoryError
    torch.empty(int(gibibytes * _GIB), dtype=torch.uint8, device=device)
