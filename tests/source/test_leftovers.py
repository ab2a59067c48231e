import pytest

from apex_wheels.source.leftovers import find_leftovers

CALL = "cudaMadeUpCall();"


def lines(text):
    return [found.line for found in find_leftovers("a.cu", text, f"// generated\n{text}")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"/* one\ntwo */\n{CALL}", [3]),
        (f'// {CALL}\n/* {CALL} */\nputs("{CALL} \\" {CALL}");', []),
        (f"#ifndef USE_ROCM\n{CALL}\n#else\n{CALL}\n#endif\n{CALL}", [4, 6]),
        (f"#if defined(USE_ROCM) || FOO\n#elif BAR\n{CALL}\n#else\n{CALL}\n#endif", []),
        (f"#if !defined(__HIP_PLATFORM_AMD__) && FOO > 2\n#ifdef X\n{CALL}\n#endif\n#endif", []),
        (f"#if !defined(USE_ROCM) && \\\n  FOO\n{CALL}\n#endif\n{CALL}", [5]),
        (f"#if FOO\n{CALL}\n#else\n{CALL}\n#endif", [2, 4]),
        (f"#if 0\n{CALL}\n#endif\n#if __CUDA_ARCH__ >= 800\n{CALL}\n#endif", []),
        (f"#if __CUDA_ARCH__ < 700\n#else\n{CALL}\n#endif", []),
        (f"#if ROCM_VERSION >= 60000\n{CALL}\n#else\n{CALL}\n#endif", [2, 4]),
        (f"#if !__CUDA_ARCH__ >= 800\n#else\n{CALL}\n#endif", [3]),
        ('#include <cublasLt.h>\n#include "cudnn_frontend.h"\nint type = CUBLAS_COMPUTE_64F;', [1, 2, 3]),
        ("void cuApplyLayerNorm(); void adam_cuda(); x.is_cuda(); C10_CUDA_CHECK(y);", []),
    ],
)
def test_leftovers_are_found_without_false_alarms(text, expected):
    assert lines(text) == expected


def test_converted_names_are_not_leftovers():
    (found,) = find_leftovers("a.cu", f"cudaFree(x);\n{CALL}", f"// generated\nhipFree(x);\n{CALL}")
    assert str(found) == "a.cu:2: cudaMadeUpCall"
