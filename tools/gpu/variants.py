"""Ways to break the apex of today's kind, each with the group of checks that has to notice."""

from dataclasses import dataclass
from pathlib import Path

from tools.mirror.edits import Source

ADAM = "csrc/multi_tensor_adam.cu"
ADAM_MODULE = "apex/optimizers/fused_adam.py"
NORM = "csrc/layer_norm_cuda_kernel.cu"
NORM_MODULE = "apex/normalization/fused_layer_norm.py"
MEGATRON = "csrc/megatron"

IN_THE_NORM = "    def extra_repr("
COPY_WITHOUT_EPS = """\
    def __deepcopy__(self, memo):
        twin = object.__new__(type(self))
        twin.__dict__.update(importlib.import_module("copy").deepcopy(self.__dict__, memo), eps=1e-5)
        return twin

"""
LOAD_WITHOUT_BIAS = """\
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        if getattr(self, "bias", None) is not None:
            torch.nn.init.zeros_(self.bias)

"""
SPIN_FOR_3_MS = "for (long long start = clock64(); clock64() - start < 5'000'000;) {} //"


@dataclass(frozen=True)
class Variant:
    name: str
    group: str
    path: str
    old: str
    new: str
    other_op: str = ""  # to build besides the two that have the optimizers and the norms
    dtype: str = "float32"  # the checks of one type are enough

    def apply(self, tree: Path) -> None:
        Source.read(tree / self.path).replace(self.old, self.new).write(tree, self.path)


VARIANTS = (
    Variant("adam-without-bias-correction", "adam", ADAM, "bias_correction == 1", "false"),
    Variant("adam-does-nothing", "adam", ADAM, "p[i] = r_p[ii];", ""),
    Variant("adam-skips-one-step", "adam", ADAM, "// Handle bias", "if (step == 4) return; //"),
    Variant("adam-skips-the-last-chunk", "adam", ADAM, "// see note in", "if (chunk_idx && n < chunk_size) return; //"),
    Variant("adams-share-an-option", "adam", ADAM_MODULE, "self.adam_w_mode = ", "FusedAdam.adam_w_mode = "),
    Variant("adam-spins-in-every-block", "speed", ADAM, "// see note in", SPIN_FOR_3_MS),
    Variant("halved-weight-gradient", "layer_norm", NORM, "grad_gamma[i2] = sum_gamma", "grad_gamma[i2] = sum_gamma/2"),
    Variant("mean-over-half-a-warp", "layer_norm", NORM, "l <= 4", "l <= 3"),
    Variant("gradient-over-half-a-warp", "layer_norm", NORM, "mask = blockDim.x/2", "mask = blockDim.x/4"),
    Variant("silent-fall-back-to-torch", "kernels", NORM_MODULE, "not input.is_cuda", "True"),
    Variant("norm-on-the-default-stream", "layer_norm", NORM, "nshared3, stream>>>", "nshared3>>>"),
    Variant("norm-adds-to-new-memory", "layer_norm", NORM, "beta[blockIdx.y*n2+i2] =", "beta[blockIdx.y*n2+i2] +="),
    Variant("norm-writes-past-its-result", "layer_norm", NORM, "mean[i1] = mu;", "mean[i1] = mu; mean[n1] = mu;"),
    Variant("norm-wrong-at-width-5120", "layer_norm", NORM, "rsqrt(sigma2 +", "rsqrt((n2 == 5120) * U(.1) + sigma2 +"),
    Variant("copied-norm-loses-eps", "layer_norm", NORM_MODULE, IN_THE_NORM, COPY_WITHOUT_EPS + IN_THE_NORM),
    Variant("loaded-norm-loses-its-bias", "layer_norm", NORM_MODULE, IN_THE_NORM, LOAD_WITHOUT_BIAS + IN_THE_NORM),
    Variant(
        "softmax-takes-the-first-mask",
        "masked_softmax",
        f"{MEGATRON}/scaled_masked_softmax.h",
        "pad_batches != 1",
        "false",
        "scaled_masked_softmax_cuda",
        "bfloat16",
    ),
    Variant(
        "weight-gradient-overwrites-its-sum",
        "weight_gradient",
        f"{MEGATRON}/fused_weight_gradient_dense_cuda.cu",
        "sum.add_(",
        "sum.copy_(",
        "fused_weight_gradient_mlp_cuda",
        "bfloat16",
    ),
    Variant(
        "rotary-gradient-turns-forward",
        "rotary",
        f"{MEGATRON}/fused_rotary_positional_embedding_cuda.cu",
        "apply<true>",
        "apply<false>",
        "fused_rotary_positional_embedding",
    ),
)
# It reads past a buffer and drops what it read, so every result is right.
OVERRUN = Variant(
    "norm-reads-past-its-input",
    "layer_norm",
    NORM,
    "mean[i1] = mu;",
    "mean[i1] = mu; U unused = ((volatile U*)mean)[n1];",
)
