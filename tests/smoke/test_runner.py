"""What surrounds the numbers: the machine, the environment, where code comes from, and how a run can end."""

import json
import os
from pathlib import Path

import pytest
from junitparser import JUnitXml

from apex_wheels.pipeline import smoke as pipeline
from apex_wheels.plan.config import load_config
from apex_wheels.plan.job import Job
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.records.manifest import Manifest, Ops
from apex_wheels.records.smoke import SMOKE_NAME, SmokeRecord
from apex_wheels.smoke.run import record_not_tested
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.workspace import Workspace, sha256_of
from apex_wheels.toolchains import DetectedGpu
from tests.support.results import make_result
from tests.support.smoke_cell import KERNELS, NORM_ONLY, library, smoke_cell

BLIND = "sees_gpu = itertools.repeat(False)"
NORM_OP = "fused_layer_norm_cuda"
JIT_ONLY = Ops(style="jit", prebuilt=(), jit=tuple(KERNELS))
NO_TOP_LEVEL_LIBRARIES = {f"{op}.so": None for op in KERNELS}


def junit_errors(cell):
    (suite,) = JUnitXml.fromfile(str(cell.folder / "smoke.xml"))
    return suite.errors


@pytest.mark.parametrize(("gpus", "said"), [([], "no GPU"), (["gfx1100", "gfx90a"], "gfx1100, gfx90a")])
def test_without_a_gpu_of_the_family_the_wheel_is_not_tested(tmp_path, gpus, said):
    cell = smoke_cell(tmp_path, gpus=gpus)
    record = cell.run()
    assert (record.outcome, record.gpu) == ("not tested", None)
    assert f"needs gfx942, and torch sees {said}" in record.reason
    assert junit_errors(cell) == 1


def test_the_gpu_of_the_family_is_chosen_among_others(tmp_path):
    record = smoke_cell(tmp_path, gpus=["gfx1036", "gfx942"]).run()
    assert (record.outcome, record.gpu.name) == ("passed", "Stand-in 1")


@pytest.mark.parametrize("variable", ["HSA_OVERRIDE_GFX_VERSION", "HSA_OVERRIDE_GFX_VERSION_1"])
def test_an_overridden_architecture_is_no_evidence(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "9.4.2")
    record = smoke_cell(tmp_path).run()
    assert record.outcome == "not tested"
    assert variable in record.reason


def test_another_torch_fails(tmp_path):
    cell = smoke_cell(tmp_path)
    cell.manifest = cell.manifest.changed(versions=cell.manifest.versions.changed(torch="2.9.1+rocm7.1.0"))
    record = cell.run()
    assert record.outcome == "failed"
    assert "built with 2.9.1+rocm7.1.0" in record.reason


def test_a_changed_wheel_fails_and_a_missing_one_is_named(tmp_path):
    cell = smoke_cell(tmp_path)
    wheel = cell.folder / cell.manifest.wheel.name
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    record = cell.run()
    assert (record.outcome, record.failure, record.wheel_sha256) == ("failed", "wheel changed", sha256_of(wheel))
    wheel.unlink()
    with pytest.raises(UsageError, match="is missing"):
        cell.run()


def test_a_wheel_that_was_cut_on_its_way_is_named_before_anything_is_installed(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path, tmp_path / "work", tmp_path / "cache")
    wheel = make_result(workspace.dist, smoke=None)
    wheel.write_bytes(wheel.read_bytes()[:100])
    manifest = Manifest.read(wheel.parent / "manifest.json")
    job = Job(manifest.lock, manifest.matrix_cell, DEFAULT_PROJECT, workspace, load_config(tmp_path))
    monkeypatch.setattr(pipeline, "detect_gpus", lambda: [DetectedGpu("gfx942")])
    monkeypatch.setattr(pipeline, "smoke_environment", lambda *_: pytest.fail("it was installed"))
    with pytest.raises(StageFailed, match="Copy or build it again"):
        pipeline.smoke_cell(job, manifest)
    assert SmokeRecord.read(wheel.parent / SMOKE_NAME).failure == "wheel changed"


@pytest.mark.parametrize("change", [lambda text: text + "#", lambda text: text.replace("0.5", "0.7")])
def test_an_installation_that_is_not_the_wheel_fails(tmp_path, change):
    cell = smoke_cell(tmp_path)
    installed = cell.site / "apex/__init__.py"
    installed.write_text(change(installed.read_text()))
    assert "the installed apex/__init__.py is" in cell.run().reason


def test_a_library_from_another_apex_on_the_path_fails(tmp_path):
    ops = Ops(style="classic", prebuilt=("amp_C",))
    cell = smoke_cell(tmp_path, files={f"{NORM_OP}.so": None}, ops=ops)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / f"{NORM_OP}.so").write_bytes(library(NORM_OP))
    (cell.site / "other.pth").write_text(str(tmp_path / "other"))
    assert "does not come from the wheel" in cell.run().reason


def test_a_module_from_another_apex_fails(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/extra.py").touch()
    cell = smoke_cell(tmp_path, on_import=f"__path__.append({str(tmp_path / 'other')!r})\nimport apex.extra")
    assert "apex.extra was loaded from" in cell.run().reason


def test_a_kernel_that_the_wheels_library_does_not_hold_fails(tmp_path):
    cell = smoke_cell(tmp_path, files={f"{NORM_OP}.so": library(NORM_OP, "somethingElse")})
    assert "holds cuApplyLayerNorm" in cell.run().reason


@pytest.mark.parametrize(("content", "said"), [(None, "holds no library"), (b"not ELF", "ImportError")])
def test_every_other_prebuilt_op_must_load(tmp_path, content, said):
    ops = Ops(style="classic", prebuilt=(*KERNELS, "mlp_cuda"))
    reason = smoke_cell(tmp_path, files={"mlp_cuda.so": content}, ops=ops).run().reason
    assert "mlp_cuda loads" in reason
    assert said in reason


@pytest.mark.parametrize(
    ("shim", "outcome"),
    [
        ("import apex.{op} as real\ndef __getattr__(name): return getattr(real, name)", "passed"),
        ("import apex.{op}\ndef __getattr__(name): raise ImportError('version mismatch')", "failed"),
    ],
)
def test_a_lazy_shim_must_lead_to_its_library(tmp_path, shim, outcome):
    shim = shim.replace("(name): ", "(name):\n if name[0] == '_': raise AttributeError(name)\n ")
    files = NO_TOP_LEVEL_LIBRARIES | {f"apex/{op}.so": library(op) for op in KERNELS}
    files |= {f"{op}.py": shim.format(op=op) for op in KERNELS}
    record = smoke_cell(tmp_path, files=files, ops=Ops(style="jit", prebuilt=tuple(KERNELS))).run()
    assert record.outcome == outcome, record.reason


def observed(tmp_path, toolchain_env, **options):
    """The record, and what the wheel saw of its surroundings."""
    spy = f"""
import json, os, shutil
Path({str(tmp_path / "seen.json")!r}).write_text(json.dumps(dict(
    env=dict(os.environ), cwd=os.getcwd(), cache=os.listdir(os.environ["TORCH_EXTENSIONS_DIR"]),
    compilers=[name for name in ("cc", "c++", "gcc", "hipcc", os.environ["CXX"]) if shutil.which(name)],
)))
"""
    record = smoke_cell(tmp_path, on_import=spy + options.pop("on_import", ""), **options).run(toolchain_env)
    return record, json.loads((tmp_path / "seen.json").read_text())


@pytest.fixture
def toolchain_env(tmp_path):
    (tmp_path / "sdk/bin").mkdir(parents=True)
    (tmp_path / "sdk/bin/hipcc").touch(0o755)
    return {"ROCM_HOME": str(tmp_path / "sdk"), "PATH": f"{tmp_path}/sdk/bin:{os.environ['PATH']}", "CXX": "c++"}


def test_a_prebuilt_wheel_gets_no_compiler_checkout_cache_or_secret(tmp_path, monkeypatch, toolchain_env):
    (tmp_path / "checkout/apex").mkdir(parents=True)
    (tmp_path / "checkout/apex/__init__.py").write_text("raise SystemExit('the checkout was imported')")
    (tmp_path / "stale/amp_C").mkdir(parents=True)
    (tmp_path / "stale/amp_C/lock").touch()
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "checkout"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "stale"))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    record, seen = observed(tmp_path, toolchain_env)
    assert record.outcome == "passed"
    assert (seen["compilers"], seen["cache"]) == ([], [])
    assert not {"ROCM_HOME", "ROCM_PATH", "CUDA_HOME"} & seen["env"].keys()
    assert seen["env"]["HIP_VISIBLE_DEVICES"] == "3"
    assert "AWS_SECRET_ACCESS_KEY" not in seen["env"]
    assert not Path(seen["cwd"]).exists()


def test_a_jit_wheel_gets_the_toolchain_and_is_labelled(tmp_path, toolchain_env):
    compile_on_first_use = f"""
import subprocess
cache = os.environ["TORCH_EXTENSIONS_DIR"]
source = Path(__file__).with_name("op.c")
flags = ["-shared", "-fPIC", "-DOP={NORM_OP}", '-DKERNELS="{KERNELS[NORM_OP]}"']
subprocess.run(["gcc", *flags, source, "-o", cache + "/{NORM_OP}.so"], check=True)
sys.path.append(cache)
"""
    files = NO_TOP_LEVEL_LIBRARIES | {
        "apex/op.c": Path(__file__).parents[1].joinpath("support/smoke_files/op.c").read_text()
    }
    record, seen = observed(tmp_path, toolchain_env, on_import=compile_on_first_use, files=files, ops=JIT_ONLY)
    assert (record.outcome, record.mode) == ("passed", "jit")
    assert "hipcc" in seen["compilers"]
    assert seen["cache"] == []


def test_a_prebuilt_wheel_that_starts_to_compile_fails(tmp_path):
    cell = smoke_cell(tmp_path, on_import="import os; os.mkdir(os.environ['TORCH_EXTENSIONS_DIR'] + '/amp_C')")
    assert "tried to compile amp_C" in cell.run().reason


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import ctypes; ctypes.string_at(0)", "(Segmentation fault) in setup: apex imports"),
        ("import os; os._exit(0)", "(exit code 0) in setup: apex imports"),
        ("sys.exit(0)", "(exit code 0) in setup: apex imports"),
        ("import atexit, os; atexit.register(os.abort)", "(Aborted) while it shut down"),
    ],
)
def test_a_crash_is_a_failure_of_its_own(tmp_path, code, said):
    cell = smoke_cell(tmp_path, on_import=code)
    record = cell.run()
    assert (record.outcome, record.failure) == ("failed", "crashed")
    assert said in record.reason
    assert junit_errors(cell) == 1


@pytest.mark.slow
def test_a_hang_times_out_and_leaves_no_process(tmp_path):
    hang = f"""
import subprocess
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
child.wait()
"""
    record = smoke_cell(tmp_path, on_import=hang).run(timeout=3)
    assert (record.outcome, record.failure) == ("failed", "timed out")
    assert "in setup: apex imports" in record.reason
    stat = Path("/proc", (tmp_path / "pid").read_text(), "stat")
    assert not stat.exists() or ") Z " in stat.read_text()


def test_a_recipe_without_checks_is_never_a_pass(tmp_path):
    record = smoke_cell(tmp_path, spec={}).run()
    assert record.outcome == "not tested" and "its recipe has no checks" in record.reason


@pytest.mark.parametrize(
    ("setting", "fault", "outcome", "said"),
    [
        ("sees_gpu = itertools.cycle([False, True])", "", "passed", "torch.profiler shows"),
        (BLIND, "", "passed", "a captured graph shows"),
        (f"{BLIND}; torch.describes_graphs = False", "", "not tested", "Neither"),
        (BLIND, "fused_layer_norm_cuda falls back to torch", "failed", "torch did the work itself"),
    ],
)
def test_a_profiler_that_misses_the_gpu_needs_other_evidence(tmp_path, setting, fault, outcome, said):
    record = smoke_cell(tmp_path, fault=fault, on_import=f"import itertools; torch.{setting}").run()
    assert record.outcome == outcome
    assert [check.detail.startswith(said) for check in record.checks if check.group == "kernels"] == [True, True]


def test_turning_the_trace_off_is_recorded(tmp_path):
    record = smoke_cell(tmp_path, spec=NORM_ONLY | {"trace_kernels": False}).run()
    assert record.outcome == "passed"
    assert {check.outcome for check in record.checks if check.group == "kernels"} == {"skipped"}


def test_any_message_stays_text_and_loses_its_credentials(tmp_path):
    cell = smoke_cell(tmp_path, on_import=r"raise RuntimeError('<b>\x00\x1b\udc80 https://me:secret@host/')")
    assert "<b>" in cell.run().reason
    (suite,) = JUnitXml.fromfile(str(cell.folder / "smoke.xml"))
    assert suite.failures == 1
    for name in ("smoke.json", "smoke.xml", "logs/smoke.log"):
        assert "secret" not in (cell.folder / name).read_text()


@pytest.mark.parametrize(("fault", "verdict"), [("", "passed"), ("halved weight gradient", "failed")])
def test_a_machine_without_a_gpu_keeps_the_verdict_on_the_same_wheel(tmp_path, fault, verdict):
    cell = smoke_cell(tmp_path, fault=fault)
    cell.run()
    assert record_not_tested(cell.manifest, cell.folder, "no GPU").outcome == "not tested"
    assert SmokeRecord.read(cell.folder / SMOKE_NAME).outcome == verdict

    rebuilt = cell.manifest.changed(wheel=cell.manifest.wheel.changed(sha256="0" * 64))
    record_not_tested(rebuilt, cell.folder, "no GPU")
    assert SmokeRecord.read(cell.folder / SMOKE_NAME).outcome == "not tested"
