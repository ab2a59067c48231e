import itertools
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from packaging.version import Version

from apex_wheels.plan.config import load_config
from apex_wheels.plan.version import History, Identity
from apex_wheels.system.uv import uv_program
from apex_wheels.system.versions import major_minor, rocm_of, torch_age
from tests.support.world_index import Index

DAY = datetime(2026, 1, 2, tzinfo=UTC)
BASE = Identity(
    Version("1.9.0"),
    "rocm",
    Version("7.10.0a20251124"),
    Version("2.9.1"),
    History("f" * 40, 9, DAY),
    "gfx94X-dcgpu",
    "f" * 16,
)
NIGHTLY = replace(
    BASE,
    base=Version("1.16.0a0"),
    platform_version=Version("10.1.0a20260807"),
    torch=Version("2.15.0a0"),
    history=History("f" * 40, 1432, DAY),
)
ROCM_OLDEST_FIRST = [
    "7.2.4",
    "7.10.0.dev0+efed3c",
    "7.10.0a20251124",
    "7.10.0a20251201",
    "7.10.0rc0",
    "7.10.0",
    "7.15.0a20260728",
    "10.1.0a20260807",
]


def resolved(index, folder, requirement):
    """What pip and uv say when they choose."""
    where = ["--index-url", index.folder.as_uri()]
    pip = [sys.executable, "-m", "pip", "--isolated", "download", *where, "--dest", folder, requirement]
    uv = [uv_program(), "pip", "compile", "--no-cache", "--python", sys.executable, *where, "-"]
    return [subprocess.check_output(command, input=requirement, text=True) for command in (pip, uv)]


def test_the_version_names_rocm_torch_source_and_family():
    stable = replace(BASE, platform_version=Version("7.2.4"))
    assert (
        str(stable.full())
        == "1.9.0+rocm.7.2.4.stable.torch.2.9.1.stable.src.10.tdkkw00.gffffffff.gfx94x.dcgpu.h264sgsf"
    )
    assert str(BASE.full()) == "1.9.0+rocm.7.10.0.nightly.20251124.torch.2.9.1.stable.src.10.tdkkw00.gfx94x.h264sgsf"


@pytest.mark.parametrize("labels", [(), ("jit",), ("local",), ("local", "dirty"), ("local", "dirty", "jit")])
@pytest.mark.parametrize("torch", ["2.9.1", "2.15.0a0", "2.15.0.dev20261227"])
def test_a_default_name_and_its_metadata_copy_fit_an_encrypted_home_folder(tmp_path, torch, labels):
    matrix = load_config(tmp_path).matrix
    for family, python in itertools.product(matrix.families, matrix.pythons):
        longest = replace(NIGHTLY, torch=Version(torch), family=family, labels=labels)
        tag = f"cp{python.replace('.', '')}"
        name = f"apex-{longest.full()}-{tag}-{tag}-manylinux_2_28_x86_64.whl"
        assert len(f"{name}.metadata".encode()) <= 143, name
        assert set(labels) - {"local"} <= set(name.split("."))
        assert longest.full() != replace(longest, digest="f" * 15 + "e").full()


@pytest.mark.parametrize(("distribution", "torch"), [("torch", None), ("torchvision", Version("2.15.0a0"))])
def test_shallow_projects_fit_too_and_are_ordered_by_time(distribution, torch):
    older = replace(NIGHTLY, distribution=distribution, torch=torch, history=History("f" * 40, 0, DAY))
    newer = replace(older, history=History("0" * 40, 0, DAY.replace(second=1)), digest="0" * 16)
    assert older.full() < newer.full()
    assert len(f"{distribution}-{newer.full()}-cp312-cp312-manylinux_2_28_x86_64.whl") <= 134


@pytest.mark.slow
def test_short_names_fall_into_place_among_published_ones_for_pip_and_uv(tmp_path):
    def published(rocm="10.1.0.nightly.20260807", torch="2.15.0.nightly.0", depth=1432):
        return Version(
            f"1.16.0a0+rocm.{rocm}.torch.{torch}.src.{depth}.20260102000000.gffffffff.gfx94x.dcgpu.hffffffffff"
        )

    ours = NIGHTLY.full()
    below = [published("7.15.0.stable"), published("10.1.0.nightly.20260806", depth=9999), published()]
    above = [published(depth=1433), published(torch="2.15.0.stable", depth=1), published("10.1.0.nightly.20260808")]
    assert sorted([*above, ours, *below]) == [*below, ours, *above]
    index = Index(tmp_path / "index")
    for newcomers, winner in (([*below, ours], ours), (above[:1], above[0])):
        for version in newcomers:
            index.add("apex", str(version))
        assert all(str(winner) in said for said in resolved(index, tmp_path, "apex>=1.16.0a0"))
    assert rocm_of(ours) == rocm_of(published()) == Version("10.1.0a20260807")


@pytest.mark.parametrize(
    "newer",
    [
        {"platform_version": Version("10.1.0a20251124")},
        {"torch": Version("2.10.0")},
        {"history": History("0" * 40, 10, DAY)},
        {"history": History("0" * 40, 10, DAY.replace(year=2020))},
        {"history": History("0" * 40, 9, DAY.replace(second=1))},
        {"revision": 1},
    ],
)
def test_newer_wins_whatever_the_hashes_are(newer):
    assert replace(BASE, digest="0" * 16, **newer).full() > BASE.full()


def test_dev_is_below_nightly_is_below_stable_and_real_resolvers_agree(tmp_path):
    versions = [replace(BASE, platform_version=Version(rocm)).full() for rocm in ROCM_OLDEST_FIRST]
    assert all(older < newer for older, newer in itertools.pairwise(versions))
    index = Index(tmp_path / "index")
    for version in versions:
        index.add("apex", str(version))
    assert all(str(versions[-1]) in said for said in resolved(index, tmp_path, "apex"))


@pytest.mark.parametrize(
    ("rocm", "expected"),
    [("7.10.0a20251124", "1.9.0+rocm7.10.0a20251124"), ("7.10.0.dev0+efed3c", "1.9.0+devrocm7.10.0.dev0.efed3c")],
)
def test_therocks_form(rocm, expected):
    assert str(replace(BASE, platform_version=Version(rocm)).therock()) == expected


@pytest.mark.parametrize(
    ("local", "rocm"),
    [
        ("rocm7.2", "7.2"),
        ("rocm10.1.0a20260811.bkc.20260813", "10.1.0a20260811"),
        ("git1a2b3c4d.devrocm7.10.0.dev0-efed3c", "7.10.0.dev0"),
        ("rocmsdk20251122", None),
        ("cu130", None),
    ],
)
def test_rocm_is_read_from_torchs_version(local, rocm):
    assert rocm_of(Version(f"2.9.1+{local}")) == (rocm and Version(rocm))


def test_versions_compare_as_numbers():
    assert major_minor("7.12.60370-490c8d4a00") == (7, 12)
    assert torch_age(Version("2.9.1+rocm10.1.0a20260807")) > torch_age(Version("2.9.1+rocm7.15.0a20260728"))
