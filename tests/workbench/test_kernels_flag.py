"""`build --kernels` in the small world, whose sources carry ready-made code objects."""

import json
from types import SimpleNamespace

import pytest

from apex_wheels.cli.kernels import KernelReport
from apex_wheels.toolchains import toolchain_named
from tests.support.binaries import code_object, library, nvidia_bundle, plain_bundle, write_wheel
from tests.support.world import write_files

DESCRIPTOR = 'asm(".data; {0}.kd: .fill 48; .byte {1}; .fill 15; .size {0}.kd, 64; .text");\n'


def holding(**kernels):
    """A source whose object holds these kernels, each given as (the number that it returns, its VGPRs)."""
    note = code_object(*({".name": name, ".vgpr_count": vgprs} for name, (_, vgprs) in kernels.items()))[120:]
    source = f'asm(".section .note.amd,\\"a\\",@note; .balign 4; .byte {",".join(map(str, note))}; .text");\n'
    for name, (number, vgprs) in kernels.items():
        source += DESCRIPTOR.format(name, (vgprs - 1) // 8) + f"int {name}(void) {{ return {number}; }}\n"
    bundle = plain_bundle(["gfx942"], library(source, module=None, flags=["-nostdlib"]))
    where = '__attribute__((used, aligned(4096), section(".hip_fatbin")))'
    return f"{where} static const unsigned char planted[] = {{{','.join(map(str, bundle))}}};\n"


def rows(said):
    return [" ".join(line.split()) for line in said.splitlines() if line.startswith(("changed", "new", "removed"))]


@pytest.mark.slow
def test_each_build_is_compared_with_the_last_that_gave_a_wheel(world, call):
    def build(source, *flags, code=0):
        (world.apex / "csrc/norm.cu").write_text(source)
        return call("build", "--source-dir", world.apex, "--kernels", *flags, code=code)

    said = build(holding(stays=(1, 8), edited=(2, 8), grows=(3, 64), goes=(4, 8)))
    assert "no earlier build to compare with. Kernels: 4." in said and len(rows(said)) == 4
    assert "Some kernels of amp_C, fused_layer_norm_cuda are left out" in said  # the stand-in hipcc's own
    write_files(world.result(), {"gpu-assembly/amp_C.gfx942.s": "of the first wheel"})
    assert "kernels since" not in build("not C++", code=1)
    assert not (world.result() / "gpu-assembly").exists()

    second = holding(_Z5comesIfEvPT_=(5, 8), stays=(1, 8), edited=(9, 8), grows=(3, 129))
    said = build(second, "--json")
    assert json.loads(call.stdout)[0]["outcome"] == "built, not tested"
    assert "since the last build: 2 changed, 1 new, 1 removed, 1 the same." in said
    assert rows(said) == [
        "new 8 0 9 0 0 0 8 gfx942 fused_layer_norm_cuda comes<float>",
        "changed 8 0 9 0 0 0 8 gfx942 fused_layer_norm_cuda edited",
        "removed 8 0 9 0 0 0 8 gfx942 fused_layer_norm_cuda goes",
        "changed 64 -> 129 0 9 0 0 0 8 -> 3 gfx942 fused_layer_norm_cuda grows",
    ]

    said = build(second, "--keep-assembly", code=1)
    assert "the wheel is reused" in said and "none changed, 4 the same." in said and not rows(said)
    assert "has no lib/llvm/bin/llvm-objdump" in said


def test_nvidias_kernels_are_said_not_to_be_read(tmp_path, capsys):
    wheel = write_wheel(tmp_path, {"amp_C.so": library(nvidia=[nvidia_bundle(["sm_90"])])})
    job = SimpleNamespace(title="cell", toolchain=toolchain_named("cuda"))
    outcome = SimpleNamespace(job=job, result=SimpleNamespace(wheel=wheel))
    KernelReport(kernels=True, assembly=False, json=False).after([outcome])
    assert "cannot read NVIDIA's kernels. `cuobjdump --dump-resource-usage" in capsys.readouterr().out
