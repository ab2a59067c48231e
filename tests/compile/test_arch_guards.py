"""Which `#if __CUDA_ARCH__` leaves AMD's GPUs without a computation."""

import pytest

from apex_wheels.compile.arch_guards import guards_without_alternative


def guards(code):
    return list(guards_without_alternative(code.replace(" | ", "\n")))


@pytest.mark.parametrize(
    "code",
    [
        "float r = 0; | #if __CUDA_ARCH__ >= 800 | r = x * 2; | #endif | return r;",
        "{ | #ifdef __CUDA_ARCH__ | return __expf(x); | #else | return 0.0f; | #endif",
        "{ | # if defined(__CUDA_ARCH__) && \\\n (__CUDA_ARCH__ >= 700) | f(x); | #else | assert(false); | #endif",
        '{ | #if __CUDA_ARCH__ < 800 | printf("no"); __trap(); | #else | return g(x); | #endif',
        "{ | #if __CUDA_ARCH__ >= 750 | int i = threadIdx.x; | if (i < n) { out[i] = 1; } | #endif",
        "{ | #if __CUDA_ARCH__ >= 600 | atomicAdd(out, v); | #endif",
        "{ | #if !__CUDA_ARCH__ == 0 | r = 1; | #endif",
        "{ | #if (__CUDA_ARCH__ >= 800) != 0 | r = 1; | #endif",
    ],
)
def test_a_guard_with_nothing_in_its_place_is_found(code):
    assert guards(code) == [2]


@pytest.mark.parametrize(
    "code",
    [
        "#if __CUDA_ARCH__ >= 350 | r = __ldg(p); | #else | r = *p; | #endif",
        "#if __CUDA_ARCH__ >= 350 | return __ldg(p); | #endif | return *p;",
        "#if __CUDA_ARCH__ >= 700 | __syncwarp(); | #endif",
        '#if __CUDA_ARCH__ >= 900 | if (early) asm("griddepcontrol.wait;"); | #endif',
        "#if __CUDA_ARCH__ >= 530 | __device__ half twice(half x) { x = x + x; } | const int n = 2; | #endif",
        "#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600 | assert(false); | #else | r = 1; | #endif",
        "#if __CUDA_ARCH__ >= 800 || defined(__HIP_DEVICE_COMPILE__) | r = 1; | #endif",
        "#ifndef USE_ROCM | #if __CUDA_ARCH__ >= 800 | r = 1; | #endif | #endif",
        "#ifdef __CUDA_ARCH__ | y = __expf(x); | #endif | #ifndef __CUDA_ARCH__ | y = expf(x); | #endif",
        "#if __CUDA_ARCH__ >= 800 | return true; | #else | return false; | #endif",
        "#if __CUDA_ARCH__ >= 800 | return 1; | #else | return 0; | #endif",
        "#if __CUDA_ARCH__ >= 900 | if (threadIdx.x == 0) cudaTriggerProgrammaticLaunchCompletion(); | #endif",
        "#if 0 | r = 1; | #endif | #endif",
    ],
)
def test_any_other_guard_is_left_alone(code):
    assert guards(code) == []
