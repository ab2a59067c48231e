"""nvcc's flags on their way to hipcc, and the targets that a project names."""

import shlex

import pytest

from apex_wheels.compile.standalone.habits import uncovered
from apex_wheels.compile.standalone.nvcc_flags import translate


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-Xptxas -O3 -Xptxas=-v --ptxas-options -v '-Xfatbin -compress-all' -O2", "-O2"),
        ("--threads 4 -t=2 -t8 --diag-suppress 177,550 -maxrregcount 64 k.hip", "k.hip"),
        ("-gencode arch=compute_90,code=sm_90 -arch=sm_80 --expt-relaxed-constexpr -G", ""),
        ("--ftz true -fmad=true --prec-div=false", "-fgpu-flush-denormals-to-zero"),
        (
            "--ftz=false --use_fast_math --prec-sqrt true",
            "-fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt",
        ),
        ("-rdc=true -fno-gpu-rdc", "-fgpu-rdc"),
        ("-rdc=false -fno-gpu-rdc", "-fno-gpu-rdc"),
        ("--default-stream per-thread -x cu -std c++17", "-fgpu-default-stream=per-thread -x hip -std=c++17"),
        ("--pre-include a.h,b.h --include-path=inc", "-include a.h -include b.h -I inc"),
        ("--compiler-options \"'-fPIC'\" -Xcompiler=-Wall,-DA=1,-ffast-math", "-fPIC -DA=1 -Xarch_host -ffast-math"),
        ("-Xcompiler -include,a.h,-isystem,inc,-D,A", "-include a.h -isystem inc -D A"),
        ("-Xcompiler -include -Xcompiler a.h -Xcompiler=-isystem/inc", "-include a.h -isystem/inc"),
        ("--linker-options -z,now -Xlinker=--as-needed", "-Xlinker -z -Xlinker now -Xlinker --as-needed"),
        ("--machine 64 --Wreorder --keep-device-functions --no-exceptions", "-fno-exceptions"),
        ("-Werror all-warnings -Werror -Wall", "-Werror -Wall"),
    ],
)
def test_a_flag_of_nvccs_is_translated_or_dropped(given, expected):
    command, changes = translate(shlex.split(given))
    assert command == expected.split() and changes


def test_clangs_own_flags_stay():
    given = shlex.split("-O3 -std=c++17 '-DNAME=a b' -I ftz -mllvm -amdgpu-early-inline-all=true -Xlinker -s -c keep")
    assert translate(given) == (given, [])


def test_fast_math_does_not_rule_out_infinities():
    command, _ = translate(["--use_fast_math"])
    assert command and not {"-ffast-math", "-ffinite-math-only"} & set(command)


@pytest.mark.parametrize(
    ("chips", "named", "left"),
    [
        ("gfx950", "gfx942", "gfx950"),
        ("gfx90a", "gfx908", "gfx90a"),
        ("gfx942", "gfx90a gfx942", ""),
        ("gfx1200 gfx1201", "gfx1200", ""),
        ("gfx942 gfx1250", "gfx942 gfx1200", "gfx1250"),
    ],
)
def test_a_projects_targets_must_cover_the_cells(chips, named, left):
    assert uncovered(chips.split(), named.split()) == left.split()
