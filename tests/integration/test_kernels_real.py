"""What `--kernels` and `--keep-assembly` read, against what the real clang wrote and said."""

import io
import random
import re

import pytest

from apex_wheels.binary.window import Window
from apex_wheels.toolchains.rocm_code import RocmCode
from tools.mirror.cache import run
from tools.mirror.toolchain import build_toolchain

# One of each kind of chip. Without HIP's headers, each takes a moment.
TARGETS = ("gfx908", "gfx942", "gfx950", "gfx1010", "gfx1030", "gfx1201", "gfx1250")
NEIGHBOURS = """
#define KERNEL extern "C" __attribute__((global)) void
__attribute__((constant)) float scales[4] = {1, 2, 3, 4};
__attribute__((device, noinline)) float helper(float x) { return x * 3.5f; }
KERNEL first(float *x) { *x *= 7.5f; /* more */ }
KERNEL calls(float *x) { *x = helper(*x); }
KERNEL reads(float *x, int n) { *x = scales[n]; }
KERNEL looks_up(float *x, int n) { const float own[40] = {1, 5, 2, 7, 3, 9, 4, 11}; *x = own[n]; }
"""


@pytest.fixture(scope="module")
def rocm():
    return build_toolchain()


@pytest.fixture
def compiled(rocm, tmp_path):
    """The GPU section that a source gives, and clang's remarks."""

    def compiled(source, *targets):
        (tmp_path / "k.hip").write_text(source)
        flags = ["-O2", "-nogpuinc", "-nogpulib", "--cuda-device-only", "--offload-compress"]
        flags += [*(f"--offload-arch={target}" for target in targets), "-Rpass-analysis=kernel-resource-usage"]
        said = run("sh", "-c", '"$@" -c k.hip -o k.o 2>&1', "sh", rocm / "llvm/bin/clang", *flags, cwd=tmp_path)
        return Window.whole(io.BytesIO((tmp_path / "k.o").read_bytes())), said

    return compiled


@pytest.mark.parametrize("target", TARGETS)
def test_the_figures_are_clangs(compiled, target):
    pick, source = random.Random(target), ""
    for number in range(30):
        limits = f"amdgpu_flat_work_group_size(1, {pick.choice([64, 192, 256, 640, 1024])})"
        limits += ", amdgpu_waves_per_eu(1, 6)" * (number % 10 == 0)
        registers = f'"v{pick.randrange(200 if number % 2 else 30)}", "s{pick.randrange(60, 100)}"'
        registers += ', "a17"' * (target.startswith("gfx9") and number % 4 == 0)
        source += f"""extern "C" __attribute__((global, {limits})) void k{number}(float *x, int n) {{
            __attribute__((shared)) volatile float row[{pick.choice([1, 1, 1000, 5000, 16000])}];
            volatile float own[{number + 1}]; own[n] = row[n]; row[1 - n] = own[0]; asm volatile("" ::: {registers});
        }}\n"""
    section, said = compiled(source, target)
    kernels = {kernel.name: kernel for kernel in RocmCode().tuned_kernels(section)}
    remarks = [dict(re.findall(r"(\w[\w ]*?)(?: \[\S+\])?: (\w+) \[-R", part)) for part in said.split("Function ")[1:]]
    assert len(remarks) == len(kernels) == 30 and len({kernel.occupancy for kernel in kernels.values()}) > 3
    for remark in remarks:
        kernel, clang = kernels[remark["Name"]], {key: int(text) for key, text in remark.items() if text.isdigit()}
        vgprs, agprs = clang["VGPRs"], clang.get("AGPRs", 0)
        both = max(vgprs, agprs) if target == "gfx908" or not agprs else vgprs + -vgprs % 4 + agprs
        assert (kernel.vgprs, kernel.agprs, kernel.sgprs) == (both, agprs, clang["TotalSGPRs"])
        assert (kernel.scratch_bytes, kernel.lds_bytes) == (clang["ScratchSize"], clang["LDS Size"])
        assert (kernel.spills, kernel.occupancy) == (clang["SGPRs Spill"] + clang["VGPRs Spill"], clang["Occupancy"])


def test_a_kernel_changes_with_what_it_runs_and_reads_and_not_with_its_place(compiled):
    targets = ("gfx942", "gfx1030", "gfx1201", "gfx1250")
    before = set(RocmCode().tuned_kernels(compiled(NEIGHBOURS, *targets)[0]))
    for old, new, name in (
        ("7.5f", "8.5f", "first"),
        ("/* more */", 'asm volatile(".fill 999, 4, 0xbf800000");', "first"),
        ("3.5f", "4.5f", "calls"),
        ("3, 4}", "3, 5}", "reads"),
        ("4, 11}", "4, 12}", "looks_up"),
    ):
        after = set(RocmCode().tuned_kernels(compiled(NEIGHBOURS.replace(old, new), *targets)[0]))
        assert {(kernel.name, kernel.target) for kernel in after - before} == {(name, target) for target in targets}


def test_the_assembly_of_two_builds_differs_only_where_the_code_does(compiled, rocm, tmp_path):
    def assembly(source):
        section, _ = compiled(source, "gfx942", "gfx1201")
        return dict(RocmCode().disassemble(tmp_path / "library.so", section, rocm))

    before, after = assembly(NEIGHBOURS), assembly(NEIGHBOURS.replace("7.5f", "8.5f"))
    assert "<helper(float)>:" in before["gfx942"] and "s_load_b64" in before["gfx1201"]
    assert "code-object" not in before["gfx942"] and "//" not in before["gfx942"]
    (line,) = set(after["gfx942"].splitlines()) - set(before["gfx942"].splitlines())
    assert line.endswith("0x41080000")  # 8.5
