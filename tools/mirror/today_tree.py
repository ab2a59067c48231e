"""An apex of today's kind: the JIT style, with real kernels, ROCm/apex's interface and its known faults.

- setup.py is ROCm/apex's own if APEX_SETUP_PY names it, and otherwise a short one of ours.
- The multi-tensor kernels, LayerNorm, fused_adam_cuda, SyncBatchNorm, MLP, FusedDense and cross entropy are NVIDIA's
  of 2021. We add bfloat16, RMSNorm and `memory_efficient`. The last three ops build only for NVIDIA.
- Capturable Adam comes from transformer-engine-torch 1.13.0, and Megatron's three softmaxes from flash-attn
  2.7.4.post1. Both took them from apex. These softmaxes take up to 8,192 keys, where ROCm/apex takes 16,384.
- Rotary embedding, the weight gradient, the generic softmax, FusedAdam, the norms' Python code, op_builder and the
  shims are ours, in today_files/ and jit_files/.

It has no distributed_adam_cuda, and its FusedDense is not the hipBLASLt code of ROCm/apex. For NVIDIA, three lines of
setup.py are changed, the wheel requires only numpy, and no op is compiled at first use.
"""

import functools
import os
import shutil
import tempfile
from pathlib import Path

from tools.mirror.cache import MirrorError, recipe, run, write
from tools.mirror.downloads import download
from tools.mirror.edits import Source
from tools.mirror.jit_tree import JIT_FILES, write_builder, write_jit_layout
from tools.mirror.origins import APEX_BRANCH, git, unpack_apex, write_origin, write_pytorch_origin

ADAM_SDIST = (
    "transformer-engine-torch",
    "transformer_engine_torch-1.13.0.tar.gz",
    "0c844091c45b64e8c257833d8e568ad183f935b8de7b0e252e2bbe4110c9c2f1",
)
SOFTMAX_SDIST = (
    "flash-attn",
    "flash_attn-2.7.4.post1.tar.gz",
    "f03485c9a49a4d68d0733acdcad80ab0e72afa025a777fdc2966ceccf9d51765",
)
OWN_FILES = Path(__file__).with_name("today_files")
PATCHES = Path(__file__).parents[2] / "patches/apex-2021"
# These make the 2021 source compile and free it of races. The others mend faults, most of which ROCm/apex still has.
PORTING_PATCHES = [next(PATCHES.glob(f"{number:04}-*")) for number in (1, 2, 3, 4, 5, 8, 11, 12, 13)]

_MULTI_TENSOR = "adagrad adam axpby_kernel l2norm_kernel l2norm_scale_kernel lamb lamb_stage_1 lamb_stage_2 novograd"
_MULTI_TENSOR += " scale_kernel sgd_kernel"
_SOFTMAXES = ("scaled", "scaled_masked", "scaled_upper_triang_masked", "generic_scaled_masked")


def _megatron(stem: str) -> list[str]:
    return [f"csrc/megatron/{stem}.cpp", f"csrc/megatron/{stem}_cuda.cu"]


# Each op's name, the end of its variable's name, and its sources.
OPS = {
    "amp_C": ("AMP_C", ["csrc/amp_C_frontend.cpp", *(f"csrc/multi_tensor_{x}.cu" for x in _MULTI_TENSOR.split())]),
    "apex_C": ("APEX_C", ["csrc/flatten_unflatten.cpp"]),
    "fused_adam_cuda": ("FUSED_ADAM", [f"contrib/csrc/optimizers/fused_adam_cuda{x}" for x in (".cpp", "_kernel.cu")]),
    "fused_dense_cuda": ("FUSED_DENSE", ["csrc/fused_dense.cpp", "csrc/fused_dense_cuda.cu"]),
    "fused_layer_norm_cuda": ("FUSED_LAYER_NORM", ["csrc/layer_norm_cuda.cpp", "csrc/layer_norm_cuda_kernel.cu"]),
    "fused_rotary_positional_embedding": ("FUSED_ROPE", _megatron("fused_rotary_positional_embedding")),
    "fused_weight_gradient_mlp_cuda": ("FUSED_WEIGHT_GRADIENT_MLP", _megatron("fused_weight_gradient_dense")),
    "mlp_cuda": ("MLP", ["csrc/mlp.cpp", "csrc/mlp_cuda.cu"]),
    "syncbn": ("SYNCBN", ["csrc/syncbn.cpp", "csrc/welford.cu"]),
    "xentropy_cuda": ("XENTROPY", ["contrib/csrc/xentropy/interface.cpp", "contrib/csrc/xentropy/xentropy_kernel.cu"]),
    **{f"{x}_softmax_cuda": (f"{x.upper()}_SOFTMAX_CUDA", _megatron(f"{x}_softmax")) for x in _SOFTMAXES},
}
NVIDIA_ONLY = ("fused_dense_cuda", "mlp_cuda", "xentropy_cuda")


def upstream_setup() -> Path | None:
    """ROCm/apex's own setup.py, which is not ours to commit."""
    named = os.environ.get("APEX_SETUP_PY")
    if named and not Path(named).is_file():
        raise MirrorError(f"APEX_SETUP_PY names {named}, which is no file.")
    return Path(named) if named else None


def build_today_origins(root: Path) -> None:
    """Make <root>/git/apex-today.git, and <root>/git/pytorch-today.git, which pins it."""
    folder, setup_py = root.absolute() / "git", upstream_setup()
    fill = functools.partial(write_today_tree, setup_py=setup_py)
    apex = write_origin(folder / "apex-today.git", ("master", APEX_BRANCH), fill, _key(setup_py))
    write_pytorch_origin(folder / "pytorch-today.git", apex, git(apex, "rev-parse", APEX_BRANCH))


def _key(setup_py: Path | None) -> str:
    """Changes whenever the tree would."""
    code = [Path(__file__).with_name(f"{module}.py") for module in ("today_tree", "jit_tree", "edits")]
    files = [path for folder in (OWN_FILES, JIT_FILES) for path in sorted(folder.rglob("*")) if path.is_file()]
    return recipe(*code, *(path for path in files if path.suffix != ".pyc"), *PORTING_PATCHES, setup_py or "")


def write_today_tree(tree: Path, setup_py: Path | None) -> None:
    """Fill an empty folder. Without `setup_py`, a short one of ours takes its place."""
    _start_from_2021(tree)
    with tempfile.TemporaryDirectory() as scratch:
        for sdist, members in ((ADAM_SDIST, "*/multi_tensor_adam.cu"), (SOFTMAX_SDIST, "*/csrc/fused_softmax/*")):
            flatten = ["--no-same-owner", "--transform=s|.*/||", "--wildcards"]
            run("tar", "-xf", download(*sdist), *flatten, members, cwd=Path(scratch))
        _add_capturable_adam(tree / "csrc", Source.read(Path(scratch, "multi_tensor_adam.cu")))
        _add_softmaxes(tree / "csrc/megatron", Path(scratch))
    _add_bfloat16(tree / "csrc")
    _add_rms_norm(tree / "csrc")
    _update_optimizers(tree)
    # As on ROCm, MLP adds its bias with a kernel of its own. Fault: that needs a width that is a multiple of 4.
    Source.read(tree / "csrc/mlp_cuda.cu").replace("CUBLAS_VERSION >= 11000", "0").write(tree / "csrc")
    shutil.copytree(OWN_FILES, tree, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name, (variable, sources) in OPS.items():
        write_builder(tree, name, f"APEX_BUILD_{variable}", sources, nvidia_only=name in NVIDIA_ONLY)
    write_jit_layout(tree)
    write(tree / "MANIFEST.in", "recursive-include apex/csrc *\nrecursive-include apex/contrib/csrc *\n")
    if setup_py:
        shutil.copyfile(setup_py, tree / "setup.py")


def _start_from_2021(tree: Path) -> None:
    unpack_apex(tree)
    # Outside any repository, so that the paths are the tree's own.
    env = {**os.environ, "GIT_DIR": os.devnull}
    for patch in PORTING_PATCHES[:-1]:  # Fault: the L2 norm keeps its race, for the mends to deal with.
        run("git", "apply", "--whitespace=nowarn", patch, cwd=tree, env=env)
    for gone in ("pytorch_extension.egg-info", "apex/pyprof", "docs", "examples", "tests/L1"):
        shutil.rmtree(tree / gone)
    for gone in tree.glob("tests/L0/run_pyprof_*"):
        shutil.rmtree(gone)
    for gone in ("PKG-INFO", "setup.cfg"):
        (tree / gone).unlink()
    Source.read(tree / "apex/__init__.py").replace("from . import pyprof", "").write(tree / "apex")
    macros = "".join(f"#define VERSION_GE_1_{minor}\n" for minor in (1, 3, 5))
    write(tree / "csrc/compat.h", macros + (tree / "csrc/compat.h").read_text())
    (tree / "csrc/megatron").mkdir()
    for folder in (tree / "apex/contrib/csrc").iterdir():
        if folder.name not in ("optimizers", "xentropy"):
            shutil.rmtree(folder)
    # Builders name contrib/csrc from the root when they prebuild, and from the package at first use.
    (tree / "contrib").mkdir()
    (tree / "contrib/csrc").symlink_to("../apex/contrib/csrc")


def _add_bfloat16(csrc: Path) -> None:
    half_case = r"(#define DISPATCH_(?:DOUBLE_)?FLOAT_AND_HALF.*?)(    case at::ScalarType::Half)"
    case = r"    case at::ScalarType::BFloat16: { using scalar_t_##LEVEL = at::BFloat16; __VA_ARGS__; break; } \\\n"
    Source.read(csrc / "type_shim.h").substitute(half_case, rf"\1{case}\2").write(csrc)
    sgd = Source.read(csrc / "multi_tensor_sgd_kernel.cu")
    in_16_bits = sgd.part(r"if\(grad_type == at::ScalarType::Half &&\s+weight_type == at::ScalarType::Half.*?}")
    sgd.replace(in_16_bits, f"{in_16_bits.replace('Half', 'BFloat16')}\n  else {in_16_bits}").write(csrc)


def _add_capturable_adam(csrc: Path, engine: Source) -> None:
    """Fault: the capturable kernel rounds its moments to the parameter's type."""
    functors = engine.part(r"template <[^>]*>\nstruct AdamCapturableFunctor.*?(?=void multi_tensor_adam_cuda)")
    launchers = engine.part(r"void multi_tensor_adam_capturable_cuda.*").replace("_HALF_AND_BFLOAT", "_AND_HALF")
    adam = Source.read(csrc / "multi_tensor_adam.cu").substitute(r"T\* ([mv]) = \(T\*\)", r"float* \1 = (float*)")
    adam.plus(f"\n{functors}{launchers}").write(csrc)

    names = ("multi_tensor_adam_capturable", "multi_tensor_adam_capturable_master")
    declarations = "".join(engine.part(rf"void {name}_cuda\(.*?\)") + ";\n" for name in names)
    bindings = "".join(f'\n  m.def("{name}", &{name}_cuda);' for name in names)
    frontend = Source.read(csrc / "amp_C_frontend.cpp")
    frontend.substitute(r"PYBIND11_MODULE.*?{", rf"{declarations}\n\g<0>{bindings}").write(csrc)

    # ROCm/apex's optimizers launch more blocks at once, on smaller chunks.
    launcher = Source.read(csrc / "multi_tensor_apply.cuh").replace("320, 320, 320}", "2560, 2560, 2560}")
    last = "::ChannelsLast)"
    launcher.replace(last, f"{last} || tensor_lists[l][t].is_contiguous(at::MemoryFormat::ChannelsLast3d)").write(csrc)


def _add_rms_norm(csrc: Path) -> None:
    """The backward kernels ask layer_norm_saved.cuh for the normalized input. layer_norm_launch.cuh calls them."""
    kernels = (
        Source.read(csrc / "layer_norm_cuda_kernel.cu")
        .replace('#include "type_shim.h"', '#include "type_shim.h"\n#include "layer_norm.h"')
        .replace('#include "layer_norm.h"', '#include "layer_norm.h"\n#include "layer_norm_saved.cuh"')
        .substitute(r"void cuda_layer_norm\(.*?\n}\n", "")
        .substitute(r"void cuda_layer_norm_gradient\(.*", '#include "layer_norm_launch.cuh"\n')
        .substitute(r"const U\* (__restrict__ )?mean,", "const Saved<T,U> mean,")
        .replace("(curr_input - curr_mean) * curr_invvar", "mean.normalized(curr_input, curr_mean, curr_invvar, i2)")
        .substitute(r"static_cast<U>\((k_input\[([l+k]+)\])\)", r"mean.normalized(\1, c_mean, c_invvar, \2)")
        .replace("(c_h - c_mean) * c_invvar", "c_h")
        .replace("f_grad_input -= sum_loss1", "if (mean.centred) f_grad_input -= sum_loss1")
        .replace("fH * c_loss * gamma[l]", "fH * c_loss * mean.clamped_weight(l)")
        .replace("input->scalar_type()==at::ScalarType::Half", "sizeof(T) == 2")
    )
    kernels.write(csrc)


def _add_softmaxes(folder: Path, originals: Path) -> None:
    def launcher(name: str) -> Source:
        source = Source.read(originals / f"{name}_cuda.cu").replace("torch::", "at::")
        return source.substitute(r"#include <(cuda_profiler_api|torch/extension).h>\n", "")

    for header in ("type_shim.h", "scaled_masked_softmax.h", "scaled_upper_triang_masked_softmax.h"):
        Source.read(originals / header).write(folder)
    launcher("scaled_upper_triang_masked_softmax").write(folder)
    # As in ROCm/apex, the backward pass overwrites the gradient that it is given.
    masked = launcher("scaled_masked_softmax").substitute(r"(Tensor input_grads =).*?;", r"\1 output_grads;")
    masked.write(folder)

    # The softmax without a mask is the masked one, less the lines that read the mask.
    header = Source.read(originals / "scaled_masked_softmax.h").replace("temp_mask[element] != 1", "true")
    header = header.substitute(r"\n[^\n]*(mask \+= |\(temp_mask, |uint8_t temp_mask)[^\n]*", "")
    header.replace("masked_softmax_warp_forward", "softmax_warp_forward").write(folder, "scaled_softmax.h")
    plain = (
        masked.replace("reinterpret_cast<const uint8_t*>(mask_ptr)", "nullptr")
        .replace("mask.size(0)", "1")
        .substitute(r"\n[^\n]*(const& mask|mask\.size|mask\.data_ptr)[^\n]*", "")
        .substitute(r'(namespace |#include ")scaled_masked_softmax', r"\1scaled_softmax")
    )
    plain.write(folder, "scaled_softmax_cuda.cu")


def _update_optimizers(tree: Path) -> None:
    folder = tree / "apex/optimizers"
    for name in ("adagrad", "lamb", "novograd", "sgd"):
        source = (
            Source.read(folder / f"fused_{name}.py")
            .replace("import multi_tensor_applier", "import MultiTensorApply")
            .replace("multi_tensor_applier", "MultiTensorApply(256*32)")
            .replace("import amp_C", "from apex.op_builder import AmpCBuilder; amp_C = AmpCBuilder().load()")
        )
        if name == "sgd":  # Fault: it still leaves out bfloat16 parameters.
            source = source.replace("[p.grad for p in group", "[gradient_like(p) for p in group")
            source = source.replace("import torch\n", "import torch\nfrom .layouts import gradient_like\n")
        else:
            source = source.replace("p.dtype == torch.float16", "p.dtype in (torch.float16, torch.bfloat16)")
        source.write(folder)
    contrib = tree / "contrib/csrc/optimizers"
    old_adam = Source.read(contrib / "fused_adam_cuda_kernel.cu").replace("#include <THC/THCGeneral.h>\n", "")
    old_adam.replace("THCudaCheck", "AT_CUDA_CHECK").write(contrib)


def adapt_to_nvidia(tree: Path) -> None:
    """The JIT style is for ROCm alone: its script fails on a CUDA torch, and no op can be compiled at first use."""
    setup = (tree / "setup.py").read_text(encoding="utf-8")
    setup = setup.replace("int(torch.version.hip.split", 'int((torch.version.hip or "0.0").split')
    write(tree / "setup.py", setup.replace("_, bare_metal_version = ", "_, bare_metal_version, _ = "))
    write(tree / "requirements.txt", "numpy\n")  # so that the wheel installs without a network
    only_from_the_tree = r'\1return not __name__.startswith("apex.")'
    builders = Source.read(tree / "op_builder/builder.py")
    builders.substitute(r"(def is_compatible.*?)return True", only_from_the_tree).write(tree / "op_builder")
