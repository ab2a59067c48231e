"""The kernels that the code objects describe, and what `diff` says of them."""

import contextlib
import io
import json
import random
import zipfile

import pytest

from apex_wheels.audit import audit_wheel
from apex_wheels.binary.budget import Budget
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.toolchains.rocm_code import RocmCode
from tests.support import results
from tests.support.binaries import code_object, compressed_bundle, library, nvidia_bundle, plain_bundle, write_wheel
from tests.support.results import make_result

BUSY = {
    ".name": "busy",
    ".vgpr_count": 128,
    ".sgpr_count": 100,
    ".vgpr_spill_count": 30,
    ".sgpr_spill_count": 4,
    ".private_segment_fixed_size": 124,
    ".group_segment_fixed_size": 1024,
}


def audited(folder, *bundles):
    return audit_wheel(write_wheel(folder, {"amp_C.so": library(hip=bundles)}))


def read(section, **limits):
    budget = Budget()
    budget.limits = budget.limits.changed(**limits)
    bundles = RocmCode().bundles(Window.whole(io.BytesIO(section)), budget)
    return [([kernel.name for kernel in bundle.kernels], bundle.kernels_listed) for bundle in bundles]


@pytest.mark.parametrize("pack", [bytes, compressed_bundle])
def test_each_kernel_is_listed_for_each_target(tmp_path, pack):
    codes = {"gfx942:xnack+": code_object(BUSY, "idle"), "gfx1201": code_object(BUSY | {".wavefront_size": 32})}
    report = audited(tmp_path, pack(plain_bundle(codes)), pack(plain_bundle(list(codes), code_object())))
    busy, idle, narrow = json.loads(report.to_bytes())["libraries"][0]["kernels"]
    figures = {"vgprs": 128, "sgprs": 100, "spills": 34, "scratch_bytes": 124, "lds_bytes": 1024}
    assert busy == {"name": "busy", "target": "gfx942:xnack+", "wavefront_size": 64} | figures
    assert narrow == busy | {"target": "gfx1201", "wavefront_size": 32}
    assert (idle["name"], idle["spills"], report.problems) == ("idle", 0, ())
    assert report.libraries[0].all_kernels_listed


@pytest.mark.parametrize(
    ("target", "sizes"),
    [
        ("gfx90a:xnack-", [64]),
        ("gfx942", [64]),
        ("gfx9-4-generic", [64]),
        ("gfx1030", [32, 64]),
        ("gfx1201", [32, 64]),
        ("gfx1250", [32]),
        ("gfx12-5-generic", [32]),
    ],
)
def test_a_wave_size_that_the_target_cannot_run_fails(tmp_path, target, sizes):
    code = code_object(*({".name": f"wave{size}", ".wavefront_size": size} for size in (16, 32, 64)))
    assert audited(tmp_path, plain_bundle([target], code)).problems == tuple(
        f"amp_C.so has kernels for waves of {size} lanes, which {target} cannot run: wave{size}."
        for size in (16, 32, 64)
        if size not in sizes
    )


@pytest.mark.parametrize(
    "bundles",
    [
        {"hip": [plain_bundle(["amdgcnspirv"], b"\x03\x02\x23\x07")]},
        {"hip": [plain_bundle(["gfx942"], code_object({".name": "odd", ".vgpr_count": "many"}))]},
        {"hip": [plain_bundle(["gfx942"], code_object({".name": "huge", ".args": [{}] * 2**19}))]},
        {"nvidia": [nvidia_bundle(["sm_90"])]},
    ],
)
def test_code_without_readable_metadata_is_said_to_be_unchecked(tmp_path, bundles):
    report = audit_wheel(write_wheel(tmp_path, {"amp_C.so": library(**bundles)}))
    assert (report.ok, report.libraries[0].kernels, report.libraries[0].all_kernels_listed) == (True, (), False)
    assert "Some kernels of amp_C.so" in report.not_checked[0]


@pytest.mark.parametrize("limit", [{"kernels": 3}, {"kernel_name_bytes": 3}])
def test_past_a_limit_kernels_are_left_unlisted(limit):
    bundle = plain_bundle(["gfx942"], code_object("a", "b"), alignment=1)
    assert read(bundle * 3, **limit) == [(["a", "b"], True), (["a"], False), ([], False)]


def test_a_bundle_that_is_not_unpacked_whole_is_not_listed():
    bundle = compressed_bundle(plain_bundle(["gfx942"], code_object("a") + random.Random(1).randbytes(300_000)))
    assert read(bundle * 2, verified_bundle_bytes=400_000) == [(["a"], True), ([], False)]


def test_damaged_metadata_raises_nothing_but_a_refusal():
    sound, generator, outcomes = plain_bundle(["gfx942"], code_object(BUSY, "idle")), random.Random(3), set()
    for _ in range(3000):
        section = bytearray(sound)
        section[generator.randrange(len(sound))] = generator.randrange(256)
        with contextlib.suppress(Malformed):
            outcomes |= {listed for _, listed in read(section)}
    assert outcomes == {True, False}


def test_the_task_counts_kernels_that_spill(tmp_path, call):
    wheel = write_wheel(tmp_path, {"amp_C.so": library(hip=[plain_bundle(["gfx942"], code_object(BUSY, "idle"))])})
    assert "gfx942   2 (1 spilling)" in call("audit", wheel)


def built(monkeypatch, dist, number, *kernels, python="3.12"):
    """A result folder whose wheel holds these kernels."""

    def with_library(*arguments, make=results.make_wheel, **options):
        with zipfile.ZipFile(wheel := make(*arguments, **options), "a") as archive:
            name = f"amp_C.cpython-{python.replace('.', '')}-x86_64-linux-gnu.so"
            archive.writestr(name, library(hip=[plain_bundle(["gfx942"], code_object(*kernels))]))
        return wheel

    with monkeypatch.context() as patch:
        patch.setattr(results, "make_wheel", with_library)
        return make_result(dist, python, version=f"1.9.{number}")


BEFORE = ("stays", "goes", BUSY | {".name": "spilled"}, BUSY | {".name": "mended"}, "busy")
AFTER = ("stays", "comes", BUSY | {".name": "spilled", ".vgpr_spill_count": 1}, "mended", BUSY)
CHANGES = [
    ("busy", "0 spills in amp_C for gfx942", "34 spills in amp_C for gfx942"),
    ("comes", None, "0 spills in amp_C for gfx942"),
    ("goes", "0 spills in amp_C for gfx942", None),
]


def kernel_changes(call, *arguments):
    changes = call.json("diff", *arguments)["changes"]
    return [(change["name"], change["old"], change["new"]) for change in changes if change["kind"] == "kernel"]


def test_diff_reports_kernels_that_appeared_vanished_or_began_to_spill(world, call, monkeypatch, caplog):
    old = built(monkeypatch, world.root / "old", 1, *BEFORE, python="3.11")
    new = built(monkeypatch, world.root / "new", 2, *AFTER)
    assert kernel_changes(call, old.parent, new.parent) == CHANGES
    assert "kernels that began to spill: 1\n  busy: 34 spills in amp_C for gfx942\n" in call(
        "diff", old.parent, new.parent
    )

    # A CI service may keep a build's records and not its wheel.
    audit_wheel(old).write(old.with_name("audit.json"))
    old.unlink()
    assert kernel_changes(call, old.parent, new.parent) == CHANGES
    old.with_name("audit.json").unlink()
    assert "Kernels are not compared" in call("diff", old.parent, new.parent) + caplog.text


@pytest.mark.slow
def test_diff_finds_what_was_staged_in_another_root(world, call, monkeypatch):
    built(monkeypatch, world.home / ".work" / "dist", 1, *BEFORE)
    call("publish", "--dev", "--staging", "--to", "elsewhere")
    new = built(monkeypatch, world.root / "new", 2, *AFTER)
    assert "1 with no earlier wheel" in call("diff", "dev", new.parent)
    assert kernel_changes(call, "dev", new.parent, "--to", "elsewhere") == CHANGES
    assert "--to needs a channel" in call("diff", new.parent, new.parent, "--to", "elsewhere", code=2)
