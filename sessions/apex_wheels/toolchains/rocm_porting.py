"""What to change in a kernel that was written for NVIDIA's GPUs, by the error that hipcc gives."""

import re

# The first pattern that is found in the error and its source line counts.
_ADVICE = (
    (
        r"mask must be a 64-bit|sizeof\(MaskT\) == 8",
        "AMD's waves have up to 64 lanes, so the masks of __shfl_sync, __ballot_sync and their kin have 64 bits. For "
        "code that counts on 32 lanes, call the form without a mask and give the width: __shfl_down(value, delta, 32). "
        "Otherwise pass __activemask(), keep ballots in 64 bits, and use warpSize in place of 32.",
    ),
    (
        r"in asm\b|<inline asm>|invalid instruction|for (inline )?asm|asm constraint|register for constraint",
        "This is inline PTX, NVIDIA's assembly. Write it in C++ or with a __builtin_amdgcn_* function, under "
        "`#ifdef __HIP_PLATFORM_AMD__`.",
    ),
    (
        r"'(mma\.h|cuda_pipeline\w*\.h|cuda/(barrier|pipeline|ptx)|cooperative_groups/\w+\.h)' file not"
        r"|'nvcuda'|'wmma'",
        "NVIDIA's tensor cores and asynchronous copies have no direct counterpart. Port the kernel to rocWMMA or "
        "Composable Kernel and to plain loads, or leave it out under `#ifndef __HIP_PLATFORM_AMD__`.",
    ),
    (
        r"'(cutlass|cute)/|/(cutlass|cute)/",
        "CUTLASS is only for NVIDIA's GPUs. Use the project's path without it, if it has one, or port the kernel to "
        "Composable Kernel or hipBLASLt.",
    ),
    (
        r"undeclared identifier '__CUDA_ARCH__'",
        "HIP does not define __CUDA_ARCH__. Test __HIP_DEVICE_COMPILE__ for GPU code, or __gfx942__ for one chip.",
    ),
    (
        r"warpSize.*constant expression|constant expression.*\n.*warpSize|'warpSize'",
        "warpSize is no constant in HIP, since a wave has 32 or 64 lanes. Use C10_WARP_SIZE in GPU code.",
    ),
    (
        r"(undeclared identifier|unknown type name|no member named) '(cuda[A-Z]|cu[A-Z]|CU(DA)?_|__nv_|nv_|cublas)"
        r"|error: '?(cuda|cublas|cusparse|cudnn|curand|nv)\w*\.h('? file not found|: No such file)",
        "hipify has no HIP name for this, or the build does not run hipify on this file. Write HIP's own name or "
        "header, under `#ifdef __HIP_PLATFORM_AMD__`.",
    ),
    (
        r"No CMAKE_CUDA_COMPILER|Failed to find nvcc|Could not find `?nvcc|DetermineCUDACompiler|Could NOT find CUDA",
        "CMake's CUDA language needs NVIDIA's compiler. Enable the language HIP instead, give the .cu files the "
        "property LANGUAGE HIP, and convert them with hipify.",
    ),
)


def porting_advice(error: str) -> str:
    for pattern, advice in _ADVICE:
        if re.search(pattern, error):
            return f"The code needs porting. {advice} `invoke patch` prepares a tree for the change."
    return ""
