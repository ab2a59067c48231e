"""FusedAdam takes float16 and bfloat16 parameters in one group.

Upstream puts both in one list, and reads all as the type of the first.
Check: "adam: *, float16 and bfloat16 in one group".
"""

from typing import Any

from . import Function, Tensor, mends
from ._lists import Lists, when_odd


@mends("amp_C")
def install(library: Any) -> None:
    when_odd(library, _one_type_at_a_time)


def _one_type_at_a_time(name: str, proceed: Function, chunk_size: int, flag: Tensor, lists: Lists, *more: Any) -> Any:
    if not name.startswith("adam") or len(set(map(len, lists))) > 1:
        return proceed(chunk_size, flag, lists, *more)
    by_type: dict[Any, list[Any]] = {}
    for partners in zip(*lists, strict=True):
        by_type.setdefault(partners[1].dtype, []).append(partners)
    for rows in by_type.values():
        proceed(chunk_size, flag, list(zip(*rows, strict=True)), *more)
    return None
