"""The apex of today's kind, from the real sdists. Only `python -m tools.gpu` compiles all of its default ops."""

import pytest

from tests.integration.conftest import REAL_CACHE
from tests.support.world import PYTHON
from tools.gpu.bench import PATCHED_2021, PORTED_2021, TODAY, Bench
from tools.gpu.variants import OVERRUN, VARIANTS
from tools.mirror.build import CONFIG, DEFAULT_ROOT
from tools.mirror.origins import git
from tools.mirror.rehearse import targets_by_llvm
from tools.mirror.today_tree import OPS, upstream_setup


def test_the_gpu_proof_can_make_every_source_and_every_broken_variant(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(REAL_CACHE))
    bench = Bench(tmp_path, "3.12", "2.11", "sm90", tmp_path / "cache")
    for source in (TODAY, PORTED_2021, PATCHED_2021):
        bench.prepare(source)
    for variant in (*VARIANTS, OVERRUN):
        bench.branch(TODAY, variant)
    assert [path for _, sources in OPS.values() for path in sources if not (bench.origin(TODAY) / path).is_file()] == []
    counts = [(bench.origin(source) / "csrc/multi_tensor_apply.cuh").read_text() for source in (TODAY, PORTED_2021)]
    assert all("int sizes[" in text for text in counts), "the faults must be left for the mends"


@pytest.mark.usefixtures("mirror_built")
def test_the_mirror_serves_upstreams_setup_script_unchanged():
    if not upstream_setup():
        pytest.skip("This test lacks its input: set APEX_SETUP_PY to the setup.py of ROCm/apex's master.")
    assert git(DEFAULT_ROOT / "git/apex-today.git", "show", "master:setup.py") == upstream_setup().read_text().strip()


def test_one_of_megatrons_ops_builds_for_gfx942(mirror):
    op = "fused_rotary_positional_embedding"
    mirror.run("build", "--python", PYTHON, "--ops", op, env={"APEX_WHEELS_CONFIG": str(DEFAULT_ROOT / CONFIG)})
    assert targets_by_llvm(mirror.wheel()) == {op: {"gfx942"}}
    assert mirror.manifest()["ops"]["jit"] == sorted(OPS.keys() - {op})
