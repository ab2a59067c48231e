"""The fused weight gradient takes tensors of any layout, and an empty batch.

Upstream hands BLAS each tensor as if it were contiguous. Check: "weight_gradient: *, transposed tensors".
"""

from typing import Any

from . import Function, Tensor, around, mends


@mends("fused_weight_gradient_mlp_cuda")
def install(library: Any) -> None:
    for name in ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"):
        around(library, name, _accumulate)


def _accumulate(upstream: Function, inputs: Tensor, slope: Tensor, total: Tensor) -> None:
    if not inputs.numel() and not slope.numel():
        return
    dense = total.contiguous()
    upstream(inputs.contiguous(), slope.contiguous(), dense)
    if dense is not total:
        total.data.copy_(dense)
