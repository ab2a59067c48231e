"""Ops left to their first use, compiled from the installed wheel by the real torch and hipcc."""

import uuid

from tests.integration.test_real_builds import jit  # noqa: F401 - a fixture
from tests.support.world import write_files


def test_a_jit_op_is_compiled_before_staging_and_a_header_left_unconverted_fails_the_build(jit):  # noqa: F811
    sources = jit.root / "jit" / "csrc"
    for kernel in sources.glob("kernels/*.cu"):
        kernel.write_text(f'{kernel.read_text()}#include "extra.inc"\n')
    write_files(sources, {"kernels/extra.inc": f"// {uuid.uuid4()}\n"})  # the record of passes outlives this test
    assert "compiled from the installed wheel" in jit.build("--ops", "jit").said
    assert "--offload-arch=gfx942" in (jit.result() / "logs" / "audit.log").read_text()

    largest = sources / "kernels" / "center.cu"
    largest.write_text(f"{largest.read_text()}// edited\n")
    assert "is unchanged since it was compiled" in jit.build("--ops", "jit").said

    for kernel in sources.glob("kernels/*.cu"):
        kernel.write_text(f"{kernel.read_text()}// edited\n")
    assert "compiled from the installed wheel" in jit.build("--ops", "jit").said

    write_files(sources, {"kernels/extra.inc": "#include <cuda_fp16.h>\n"})  # hipify does not know this suffix
    said = jit.build("--ops", "jit", code=1).said
    assert "does not compile from the installed wheel" in said and "apex/csrc/kernels/extra.inc:1:10: fatal" in said
    jit.run("publish", "--dev", "--staging", code=3)
