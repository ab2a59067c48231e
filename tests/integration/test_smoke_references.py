"""apex's case tables under a real torch on the CPU: right float32 kernels pass, and each kind of fault is refused."""

import collections
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from apex_wheels import smoke
from apex_wheels.projects.apex import Apex
from tools.mirror.build import environment
from tools.mirror.origins import unpack_apex
from tools.mirror.torch_wheel import build_torch

FILES = Path(__file__).parents[1] / "support/smoke_files"
# A CPU is slow at this. So every table runs in one type, and only a few get the large cases.
LARGE = "more chunks|more rows|more columns|sizes around|widths from|vocabularies|well-known|large model|every multiple"
LARGE += r"|random (sizes|lengths|numbers)|many rows|many tokens|\d,\d+ keys|516 keys|more batches|long context"
TYPES = "(adam|rms_norm|.*softmax|rotary|weight_gradient): bfloat16|(sgd|lamb.*|adagrad|novograd|layer_norm): float32"
TYPES += "|(scale|axpby|l2norm|master_sgd|contrib_adam|dense|mlp|xentropy|syncbn|flatten): float16"
SOUND = f"(?!.*({LARGE}))({TYPES}|training:|kernels:|side effects:).*|scale: float16, .*|.*: bfloat16, random .*"
# bfloat16 has the widest tolerances, so what it catches the other types catch too.
FAULTS = {
    "adam without bias correction": ("adam: bfloat16, the usual options", "after step 1"),
    "adam does nothing": ("adam: bfloat16, a single element", "after step 1"),
    "adam skips one step": ("adam: bfloat16, the usual options", "after step 4"),
    "adam skips the last chunk": ("adam: bfloat16, L2 decay", "at element 73,84"),
    "adam stops after one launch's tensors": ("adam: bfloat16, more tensors than a launch takes", "after step 1"),
    "adam stops after one launch's chunks": ("adam: bfloat16, more chunks than a launch takes", "after step 1"),
    "adam ignores the decay mode": ("adam: bfloat16, L2 decay", "times the tolerance"),
    "adam uses the first group's settings": ("adam: bfloat16, three groups", "times the tolerance"),
    "adam has eps under the root": ("adam: bfloat16, gradients of every magnitude", "times the tolerance"),
    "adam counts steps in a byte": ("adam: bfloat16, step 256", "after step 2"),
    "adam forgets its step when it resumes": ("adam: bfloat16, saved and resumed", "after step 3"),
    "adam returns at a learning rate of zero": ("adam: bfloat16, a warm-up from a learning rate of zero", "step 2"),
    "adam keeps a parameter's first address": ("adam: bfloat16, parameters that move in memory", "after step 2"),
    "adam takes only 512 tensors": ("adam: bfloat16, as many tensors as a large model has", "after step 1"),
    "adam hides NaN": ("adam: bfloat16, inf and NaN in the gradient", "and not nan"),
    "adam writes past the end": ("adam: bfloat16, a single element", "next to a tensor was written"),
    "adam changes the gradient": ("adam: bfloat16, a single element", "an input was changed"),
    "optimizers share an option through their class": ("adam: bfloat16, L2 decay", "after step 1"),
    "adam does not load its learning rate": ("adam: bfloat16, saved and resumed", "after step 3"),
    "adam keeps the state that it has when it loads": ("adam: bfloat16, rolled back", "after step 3"),
    "adam skips its thousandth call": ("training: 1,200 steps", "in step 1,000"),
    "adam seeds the generator": ("side effects: no random numbers are drawn", "random numbers that follow"),
    "a copy of a norm loses eps": ("layer_norm: bfloat16, copy.deepcopy", "the output of the copy"),
    "a copy of a norm is no longer frozen": ("layer_norm: bfloat16, copies of a frozen layer", "'weight': True"),
    "a compiled norm loses eps": ("layer_norm: bfloat16, torch.compile", "the output"),
    "norm divides by a zero weight": ("layer_norm: bfloat16, memory_efficient, with zero weights", "a zero weight"),
    "adam does not load eps": ("adam: bfloat16, saved and resumed", "after step 3"),
    "softmax stops after 256 queries": ("softmax: bfloat16, the queries of well-known models", "the output"),
    "loading a norm loses its bias": ("layer_norm: bfloat16, load_state_dict", "the output of the copy"),
    "norms share what they keep for the backward pass": ("rms_norm: bfloat16, layers side by side", "gradient"),
    "norm is wrong at width 5120 alone": ("layer_norm: bfloat16, the widths of well-known models", "rows of 5,120"),
    "norm is wrong at width 1920 alone": ("rms_norm: bfloat16, every multiple of 128 up to 32,768", "rows of 1,920"),
    "norm raises for a sliced input": ("layer_norm: bfloat16, sliced tensors", "AssertionError"),
    "softmax refuses 1,024 keys": ("softmax: bfloat16, the lengths of well-known models", "AssertionError"),
    "softmax takes every input for contiguous": ("softmax: bfloat16, transposed tensors", "the output"),
    "softmax takes the first batch's mask": ("masked_softmax: bfloat16, a mask of padding", "the output"),
    "softmax sees one token ahead": ("causal_softmax: bfloat16, a scale of 1", "the output"),
    "softmax does not subtract the maximum": ("softmax: bfloat16, scores far below zero", "has nan"),
    "softmax reuses its output": ("softmax: bfloat16, other calls between the passes", "the output"),
    "softmax's gradient is not scaled": ("causal_softmax: bfloat16, a scale of 0.125", "the gradient"),
    "the weight gradient overwrites": ("weight_gradient: bfloat16, 16-bit main_grad, a small layer", "main_grad"),
    "the weight gradient passes through 16 bits": ("weight_gradient: float16, a small layer", "main_grad"),
    "rotary turns forward in both passes": ("rotary: bfloat16, images", "backward_2d"),
    "rotary drops the rest of a head": ("rotary: bfloat16, only a part of each head", "at element 18"),
    "rotary rounds its angles": ("rotary: bfloat16, a long context", "forward"),
    "contrib adam does not unscale": ("contrib_adam: float16, the usual options", "the first moment"),
    "scale saturates": ("scale: float16, huge values", "inf"),
    "no overflow is flagged": ("axpby: float16, nan at element 1", "the overflow flag"),
    "l2norm loses the last element of a long tensor": ("l2norm: float16, sizes around a block and a chunk", "norm"),
    "l2norm counts chunks without the first tensor": ("l2norm: float32, the longest tensor first", "norm"),
    "halved weight gradient": ("layer_norm: bfloat16, several dimensions", "the weight gradient"),
    "no bias gradient": ("layer_norm: bfloat16, several dimensions", "not have been used"),
    "input gradient ignores the weight": ("layer_norm: bfloat16, several dimensions", "the input gradient"),
    "norm reduces over half a wave": ("layer_norm: bfloat16, widths from 1 to 12,288", "rows of 33"),
    "norm ignores eps": ("layer_norm: bfloat16, a tiny eps", "times the tolerance"),
    "norm ignores eps when it evaluates": ("layer_norm: bfloat16, evaluation mode", "the output"),
    "one NaN in the output": ("layer_norm: bfloat16, several dimensions", "has nan"),
    "rms norm subtracts the mean": ("rms_norm: bfloat16, several dimensions", "the output"),
    "norm takes the variance in one pass": ("layer_norm: float32, a large mean", "the output"),
    "norm flushes small outputs": ("layer_norm: bfloat16, tiny inputs", "without weights has 0"),
    "norm stops at the grid's last row": ("layer_norm: bfloat16, more rows than a grid has blocks", "the output"),
    "norm takes every input for contiguous": ("layer_norm: bfloat16, sliced tensors", "the output"),
    "the weight gradient is added to new memory": ("layer_norm: bfloat16, several dimensions", "has nan"),
    "dense layers shrink their bias": ("dense: float16, a small layer", "the output"),
    "cross entropy counts padding": ("xentropy: float16, no smoothing", "the loss"),
    "batch norm ignores its momentum": ("syncbn: float16, no weights", "the running mean"),
}
RAISES, EMPTY_BATCH = "norm raises for an empty batch", "layer_norm: float16, an empty batch"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    env = tmp_path_factory.mktemp("torch")
    (wheel,) = build_torch("{}.{}".format(*sys.version_info)).glob("*.whl")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, env], check=True)
    # Without --no-deps, this torch would ask for the ROCm SDK.
    needs = ["filelock", "fsspec", "jinja2", "mpmath", "networkx", "sympy", "typing-extensions"]
    subprocess.run(
        [*uv, "pip", "install", "--python", env / "bin/python", "--no-deps", wheel, *needs],
        env=environment(),
        check=True,
    )
    return env / "bin/python"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    unpack_apex(folder := tmp_path_factory.mktemp("apex"))
    return folder


def run_tables(python, checks, source, request):
    command = [python, "-B", FILES / "run_tables.py", checks, source, json.dumps(request)]
    return json.loads(subprocess.check_output(command))


@pytest.fixture(scope="module")
def outcomes(python, source):
    faults = {fault: re.escape(case) for fault, (case, _) in FAULTS.items()}
    return run_tables(python, Apex.checks, source, {"": SOUND, RAISES: EMPTY_BATCH, **faults})


def test_right_kernels_fail_only_where_the_2021_classes_need_a_mend(outcomes):
    assert [case for case, (outcome, _) in outcomes[""].items() if outcome == "failed"] == [
        "sgd: float32, a first gradient that comes late",
        "sgd: float32, a late first gradient among other types",
        "sgd: float32, bfloat16 parameters",
        "sgd: float32, float64 parameters",
        "sgd: float32, float16 and bfloat16 in one group",
        "novograd: float32, parameters in another order",
    ]
    skipped = {detail for outcome, detail in outcomes[""].values() if outcome == "skipped"}
    assert {detail for detail in skipped if "rms" not in detail.lower()} == {
        "there is no second GPU of this model",
        "too large for a CPU",
    }
    passed = collections.Counter(
        case.partition(":")[0] for case, (outcome, _) in outcomes[""].items() if outcome == "passed"
    )
    assert len(passed.keys() - {"setup"}) == 26
    assert min(passed[group] for group in ("adam", "layer_norm", "rms_norm")) > 50


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_by_the_case_that_is_about_it(outcomes, fault):
    case, said = FAULTS[fault]
    outcome, detail = outcomes[fault][case]
    assert outcome == "failed"
    assert said in detail


def test_any_exception_on_an_unusual_input_is_a_refusal(outcomes):
    assert outcomes[RAISES][EMPTY_BATCH] == ["refused", "AssertionError: "]
    assert outcomes[""]["sgd: float32, strided tensors"][0] == "refused"


def test_a_new_check_is_one_file_and_one_line(python, source, tmp_path):
    checks = Path(shutil.copytree(Apex.checks, tmp_path / "checks"))
    (checks / "ours.py").write_text("def run(session): session.check('ours', 'it runs', lambda: 'it ran')")
    suite = (checks / "suite.py").read_text()
    (checks / "suite.py").write_text(suite.replace("MODULES = (\n", 'MODULES = (\n    "ours",\n'))
    assert run_tables(python, checks, source, {"": "ours: .*"}) == {"": {"ours: it runs": ["passed", "it ran"]}}


def test_a_blind_profiler_still_shows_when_torch_did_the_work(python):
    printed = subprocess.check_output([python, "-B", FILES / "blind_profiler.py", Path(smoke.__file__).parent])
    assert [said.split(",")[0] for said in json.loads(printed)] == [
        "a captured graph shows kernel from op.so",
        *["torch did the work itself"] * 6,
    ]
