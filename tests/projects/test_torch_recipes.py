"""The packaged recipes of PyTorch and torchvision, against what their real trees do."""

import pytest

from apex_wheels.audit import Expectation, audit_wheel
from apex_wheels.plan.config import load_config
from apex_wheels.records.manifest import Ops
from tests.support import binaries
from tests.support.smoke_cell import smoke_cell

# Tests that fail with AMD's own wheels, under the names that PyTorch generates, and a neighbour that must still run.
KNOWN_FAILURES = {
    "nn": (["RNN_dropout_state", "rnn_check_device", "CTCLoss_cudnn_cuda"], "RNN_dropout"),
    "torch": (["print", "index_add_correctness", "terminate_handler_on_crash"], "index_add"),
    "binary_ufuncs": (
        ["trapezoid_cuda", "batch_vs_slicing___rpow___cuda_complex64", "non_contig__refs_pow_cuda_complex64"],
        "non_contig_pow_cuda_float32",
    ),
    "autograd": (["side_stream_backward_overlap"], "grad"),
}


@pytest.mark.parametrize("name", KNOWN_FAILURES)
def test_known_failures_on_rocm_leave_the_gate_open_and_new_ones_shut_it(tmp_path, name):
    known, neighbour = KNOWN_FAILURES[name]
    path = f"test/test_{name}.py"
    listed = load_config(tmp_path).projects["pytorch"].smoke.test_files[path]
    cell = smoke_cell(tmp_path, spec={"test_files": {path: listed}})
    failing = "".join(f"def test_{each}(): assert False\n" for each in (*known, neighbour))
    cell.pack_tests({path: f"{failing}def test_sound(): pass\n"})
    assert f"1 passed, 1 failed, {len(known)} skipped: test_{neighbour};" in cell.run().reason


def test_pytorchs_tests_get_scipy_without_which_some_have_no_reference(tmp_path):
    assert "scipy" in load_config(tmp_path).projects["pytorch"].smoke.requirements


@pytest.mark.parametrize(
    ("needs", "lacking"),
    [
        (["libjpeg.so.62", "libpng16.so.16"], []),
        (["libpng16.so.16"], ["libjpeg.so*"]),
        ([], ["libjpeg.so*", "libpng*.so*"]),
    ],
)
def test_a_torchvision_that_was_built_without_jpeg_or_png_is_refused(tmp_path, needs, lacking):
    files = {"torchvision/image.so": binaries.library(needs=needs)}
    wheel = binaries.write_wheel(tmp_path, files, name="torchvision", tag="cp312-cp312-linux_x86_64")
    recipe = load_config(tmp_path).projects["torchvision"]
    expected = Expectation(targets=("gfx942",), toolchain="rocm", ops=Ops(style="classic", prebuilt=()))
    expected = expected.changed(host_libraries=recipe.host_libraries, required_libraries=recipe.required_libraries)
    problems = audit_wheel(wheel, expected).problems
    assert len(problems) == len(lacking) and all(map(str.__contains__, problems, lacking))
