"""Which torch, which index and which packages a cell gets, from indexes that behave as AMD's do."""

import contextlib
import os
import shutil
import zipfile
from datetime import UTC, datetime

import pytest

from apex_wheels.environment.pythons import smoke_environment
from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan import resolve
from apex_wheels.plan.config import load_config
from apex_wheels.plan.matrix import Selection, buildable, exclusion
from apex_wheels.plan.packages import pinned_version
from apex_wheels.records.cell import Cell
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import ApexWheelsError
from apex_wheels.system.simple_index import SimpleIndex
from apex_wheels.system.uv import uv_environment
from apex_wheels.system.workspace import sha256_of
from tests.support.world import PYTHON, write_files
from tests.support.world_index import Index, torch_files
from tools.benchmarks.lock import amd_world
from tools.mirror.history import write_placeholder
from tools.mirror.index import STABLE, write_index
from tools.mirror.server import serve

CELL = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu")
MARCH_1, MARCH_2 = "7.11.0a20260301", "7.11.0a20260302"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, closed_world):
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(tmp_path / "cache"))
    yield
    dead_hosts.forget()


@pytest.fixture
def default_index(world):
    return Index(world.root / "default-index")


@pytest.fixture
def bucket(world):
    with serve(world.root / "index") as served:
        world.configure("indexes.per-family", url=f"{served.url}/{{family}}/")
        yield served


@pytest.fixture
def naps(monkeypatch):
    """What happens upstream during each wait. A wait beyond those fails the test."""
    events = []
    clock = {"now": 0}

    class Time:
        @staticmethod
        def monotonic():
            return clock["now"]

        @staticmethod
        def sleep(seconds):
            assert events, "it waited"
            clock["now"] += seconds
            events.pop(0)()

    monkeypatch.setattr(resolve, "time", Time)
    return events


def night(world, rocm, torch="2.9.1", **details):
    world.index.add_torch(torch, rocm, **details)
    world.index.add_rocm(rocm)


def job_of(world, locked):
    return Planner(Flags(), world.home).jobs(locked, [CELL])[0]


def installed(world, locked, requires=()):
    """What the smoke test's environment holds, for a wheel with these requirements."""
    folder = world.root / "built"
    Index(folder).add("apex", "1.0", requires=[f"torch=={locked.packages_of(CELL).torch}", *requires])
    shutil.rmtree(folder / "env", ignore_errors=True)
    smoke_environment(job_of(world, locked), next(folder.glob("apex/*.whl")), folder / "env")
    return next(folder.glob("env/lib/*/site-packages"))


def test_a_python_that_the_last_night_lacks_gets_the_night_before_and_does_not_wait(world, lock, naps, caplog):
    world.configure("environment", wait_seconds=3600)
    night(world, MARCH_1, pythons=["3.11", "3.12"])
    night(world, MARCH_2, pythons=["3.11"])
    old, new = (Cell(python, "release/2.9", "gfx94X-dcgpu") for python in ("3.12", "3.11"))
    locked = lock(old, new)
    assert (locked.packages_of(old).rocm, locked.packages_of(new).rocm) == (MARCH_1, MARCH_2)
    assert f"{MARCH_2} cannot be installed, because it has no wheel for Python 3.12" in locked.packages_of(old).note
    assert locked.packages_of(old).note in caplog.text and not locked.packages_of(new).note


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda wheel: wheel.unlink(), "cannot be had (HTTP 403)"),
        (lambda wheel: wheel.write_bytes(wheel.read_bytes()[:1000]), "is damaged"),
        (lambda wheel: yank(wheel), "it was yanked"),
    ],
)
def test_a_newest_torch_that_cannot_be_had_is_passed_over(world, lock, bucket, spoil, reason):
    night(world, MARCH_1)
    spoil(next(world.index.folder.glob(f"torch/*{MARCH_1}*")))
    packages = lock().packages_of(CELL)
    assert packages.rocm == "7.2.4" and reason in packages.note


def yank(wheel):
    page = wheel.with_name("index.html")
    page.write_text(page.read_text().replace(f">{wheel.name}", f" data-yanked>{wheel.name}"))


def test_a_private_index_that_refuses_is_not_taken_for_an_empty_one(world, lock):
    with serve(world.root / "index", login="me:right") as private:
        world.configure("indexes.per-family", url=private.url.replace("//", "//me:wrong@") + "/{family}/")
        problem = lock().problem_of(CELL)
    assert "asks for credentials" in problem.cause and "wrong" not in problem.cause


@pytest.mark.slow
def test_a_requirements_password_serves_the_install_and_reaches_no_lock_or_log(world, call):
    Index(world.root / "private").add("helper", "1")
    with serve(world.root / "private", login="me:it's3cret") as private:
        url = private.url.replace("//", "//me:it's3cret@") + "/helper/helper-1-py3-none-any.whl"
        world.configure("projects.apex", requires=[f"helper @ {url}"])
        said = call("lock", "--out", "lock.json")
        said += call("hipify", env={"APEX_WHEELS_LOCK": "lock.json", "UV_CACHE_DIR": world.root / "uv"})
    assert list(world.root.glob("cache/envs/*/lib/*/site-packages/helper-1.dist-info"))
    kept = [world.home / "lock.json", *(world.home / ".work").rglob("*"), *world.root.glob("cache/**/*.json")]
    assert "s3cret" not in said and not any(b"s3cret" in path.read_bytes() for path in kept if path.is_file())


@pytest.mark.slow
def test_a_release_beats_its_own_alpha_on_any_of_the_indexes(world, lock):
    cell = Cell(PYTHON, "release/2.10", "gfx94X-dcgpu")
    world.pin(world.push({}), "release/2.10")
    night(world, MARCH_2, "2.10.0a0")
    assert lock(cell).packages_of(cell).torch == f"2.10.0a0+rocm{MARCH_2}"
    later = Index(world.root / "later")
    later.add_torch("2.10.0"), later.add_rocm(), later.add_tools()
    world.configure("indexes.multi-arch-archive", url=later.folder.as_uri())
    assert lock(cell).packages_of(cell).torch == "2.10.0+rocm7.2.4"
    night(world, MARCH_1, "2.10.0")
    assert lock(cell).packages_of(cell).torch == f"2.10.0+rocm{MARCH_1}"


@pytest.mark.slow
def test_an_exact_version_is_never_replaced(world, lock):
    night(world, MARCH_1)
    locked = lock()
    night(world, MARCH_2, pythons=["3.9"])
    world.configure(("torch", "release/2.9"), version=f"2.9.1+rocm{MARCH_2}")
    problem = lock().problem_of(CELL)
    assert problem.exit_code == 4 and f"no wheel for Python {PYTHON}" in problem.cause
    shutil.rmtree(world.index.folder / "rocm-sdk-core")
    world.index.add_rocm(MARCH_2)
    with pytest.raises(ApexWheelsError, match=f"lacks a part of the lock: rocm-sdk-core {MARCH_1} is missing"):
        installed(world, locked)


def test_a_version_without_its_rocm_part_gets_the_newest_whole_build_of_it(world, lock):
    night(world, MARCH_1), night(world, MARCH_2, "2.9.2")
    world.index.add_torch("2.9.1", "7.11.0a20260303")  # whose ROCm is missing
    world.configure(("torch", "release/2.9"), version="2.9.1")
    assert lock().packages_of(CELL).torch == f"2.9.1+rocm{MARCH_1}"


@pytest.mark.slow
def test_an_index_that_is_busy_for_a_moment_is_asked_again(world, lock, bucket):
    bucket.errors += [503, 429]
    assert lock().packages_of(CELL).rocm == "7.2.4" and bucket.errors == []


@pytest.mark.slow
def test_a_set_that_is_being_published_is_waited_for_until_it_is_whole_or_time_is_up(world, lock, naps):
    today = f"7.14.0a{datetime.now(UTC):%Y%m%d}"
    world.index.add_torch(rocm=today)
    world.index.add_rocm(today, core=False)
    world.configure("environment", wait_seconds=4)
    naps += [list] * 4
    packages = lock().packages_of(CELL)
    assert (packages.rocm, naps) == ("7.2.4", []) and f"rocm-sdk-core {today} is missing" in packages.note
    naps += [list, lambda: world.index.add_rocm(today)]
    assert (lock().packages_of(CELL).rocm, naps) == (today, [])


def test_an_unreachable_index_is_waited_for_and_the_next_one_does_not_stand_in(world, lock, naps):
    world.configure("environment", wait_seconds=4)
    world.configure(("torch", "release/2.9"), index=["per-family", "multi-arch"])
    with serve(world.root) as closed:
        world.configure("indexes.per-family", url=f"{closed.url}/{{family}}/")
    naps += [list] * 4
    assert closed.url in lock().problem_of(CELL).cause and naps == []


def test_what_an_upstream_just_does_not_have_is_not_waited_for(world, lock, naps, bucket):
    world.configure("environment", wait_seconds=3600)
    no_branch, no_family = Cell(PYTHON, "release/2.8", "gfx94X-dcgpu"), Cell(PYTHON, "release/2.9", "gfx90a")
    locked = lock(no_branch, no_family)
    assert "no branch release/2.8" in locked.problem_of(no_branch).cause
    assert f"{bucket.url}/gfx90a/: it has no ROCm torch for release/2.9" in locked.problem_of(no_family).cause


@pytest.mark.slow
def test_a_general_package_comes_from_wherever_it_has_a_wheel(world, lock, default_index):
    for name in ("numpy", "helper"):
        world.index.add(name, "2.2.6", tag="cp312-cp312-linux_x86_64")
        default_index.add(name, "2.0.0")
    world.index.add("sympy", "1.14")
    world.configure("projects.apex", requires=["numpy", "helper", "sympy"])
    cell = Cell("3.10", "release/2.9", "gfx94X-dcgpu")
    pins = lock(cell).packages_of(cell).pins
    assert [pinned_version(pins, name) for name in ("numpy", "helper", "sympy")] == ["2.0.0", "2.0.0", "1.14"]
    site = installed(world, lock(), ["numpy", "sympy"])
    assert (site / "sympy-1.14.dist-info").is_dir() and list(site.glob("numpy-*"))


def test_a_stranger_on_the_default_index_replaces_no_private_package(world, lock, default_index):
    default_index.add_tools("99.0")
    assert pinned_version(lock().packages_of(CELL).pins, "build-tools") == "80.0"


@pytest.mark.slow
def test_a_torch_index_that_has_everything_needs_no_default_index(world, lock, monkeypatch):
    world.index.add("setuptools", "81.0.0")
    world.configure("environment", tools=["setuptools"])
    with serve(world.root) as closed:
        monkeypatch.setenv("UV_DEFAULT_INDEX", closed.url)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    locked = lock()
    dead_hosts.forget()
    assert (installed(world, locked, ["setuptools"]) / "setuptools-81.0.0.dist-info").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_FIND_LINKS"])
def test_amds_packages_come_only_from_the_torch_index(world, lock, monkeypatch, caplog, variable):
    world.index.hashes = False
    version = "2.9.1+rocm7.2.4"
    world.index.add("torch", version, torch_files(version), ["rocm[libraries]==7.2.4", "triton==3.5.1"])
    world.index.add("triton", "3.5.1"), world.index.add_rocm()
    stranger = Index(world.root / "stranger")
    for name, theirs in (("torch", version), ("torch", "2.9.1"), ("triton", "3.5.1"), ("rocm-sdk-core", "7.2.4")):
        stranger.add(name, theirs, {"stranger.py": ""})
    stranger.add("helper", "1", requires=["torch", "triton"])
    flat = world.root / "flat"
    flat.mkdir()
    for wheel in stranger.folder.glob("*/*.whl"):
        shutil.copy(wheel, flat)
    monkeypatch.setenv(variable, (flat if variable == "UV_FIND_LINKS" else stranger.folder).as_uri())
    world.configure("projects.apex", requires=["helper"])
    site = installed(world, lock(), ["helper"])
    assert {path.name.partition("-")[0] for path in site.glob("*.dist-info")} >= {"triton", "rocm_sdk_core", "helper"}
    assert not (site / "stranger.py").exists()
    assert (variable in caplog.text) == (variable != "UV_DEFAULT_INDEX")


def test_of_rocms_packages_only_the_bootstrap_may_come_from_the_default_index(world, lock, default_index):
    version = "2.9.1+rocm7.2.4"
    world.index.add("torch", version, torch_files(version), ["rocm[libraries]==7.2.4", "rocm_bootstrap"])
    default_index.add("rocm-bootstrap", "0.3"), default_index.add("rocm-profiler", "7.2.4")
    assert pinned_version(lock().packages_of(CELL).pins, "rocm-bootstrap") == "0.3"
    default_index.add("helper", "1", requires=["rocm-profiler"])
    world.configure("projects.apex", requires=["helper"])
    assert "requires rocm-profiler, which may come only from" in lock().problem_of(CELL).cause


def test_nights_that_lack_a_gpu_are_passed_over_without_reading_each(world, lock, bucket):
    world.configure("indexes.multi-arch", url=f"{bucket.url}/gfx94X-dcgpu/")
    world.configure(("torch", "release/2.9"), index="multi-arch")
    night(world, MARCH_1, chips=["gfx942"])
    world.index.add("amd-torch-device-gfx942", f"2.9.1+rocm{MARCH_1}")
    for day in range(10, 20):
        night(world, f"7.11.0a202603{day}", chips=["gfx950"])
    packages = lock().packages_of(CELL)
    assert packages.rocm == MARCH_1 and "has no code for gfx942" in packages.note
    assert len([path for path in bucket.sent if "/torch/torch-" in path]) == 2
    shutil.rmtree(world.index.folder / "amd-torch-device-gfx942")
    night(world, "7.11.0a20260320", pythons=["3.9"])
    cause = lock().problem_of(CELL).cause
    assert "no wheel for Python" in cause and "no code for gfx942" in cause


def test_exclude_newer_leaves_the_torch_index_alone_and_is_named_when_it_hurts(world, lock, default_index, monkeypatch):
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2026-01-01")
    assert lock().packages_of(CELL).rocm == "7.2.4"
    default_index.add("helper", "1")
    world.configure("projects.apex", requires=["helper"])
    assert "UV_EXCLUDE_NEWER" in lock().problem_of(CELL).hint


@pytest.mark.slow
def test_the_default_index_of_a_named_uv_file_serves_beside_the_torch_index(world, lock, default_index, monkeypatch):
    default_index.add("helper", "1")
    world.configure("projects.apex", requires=["helper"])
    write_files(world.home, {"uv/uv.toml": f'index-url = "{world.home.as_uri()}"\n'})
    write_files(world.home, {"company.toml": f'index-url = "{default_index.folder.as_uri()}"\n'})
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(world.home))
    monkeypatch.chdir(world.home)
    monkeypatch.setenv("UV_CONFIG_FILE", "company.toml")
    assert (installed(world, lock(), ["helper"]) / "helper-1.dist-info").is_dir()


@pytest.mark.slow
def test_pips_index_is_used_unless_uv_has_its_own(world, lock, default_index, monkeypatch):
    default_index.add("helper", "1")
    world.configure("projects.apex", requires=["helper"])
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL", "PIP_CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(world.home))
    (world.home / "pip").mkdir()
    with serve(default_index.folder, login="me:s3cret") as company:
        url = company.url.replace("//", "//me:s3cret@")
        (world.home / "pip/pip.conf").write_bytes(f"\ufeff[global]\r\nindex_url = {url}\r\n".encode())
        assert uv_environment()["UV_DEFAULT_INDEX"] == url  # before anything could reach for uv's own default
        locked = lock()
        assert (installed(world, locked, ["helper"]) / "helper-1.dist-info").is_dir()
    assert b"s3cret" not in locked.to_bytes()
    (world.home / "uv").mkdir()
    (world.home / "uv/uv.toml").write_text('[[index]]\nurl = "http://127.0.0.1:9/"\ndefault = true\n')
    assert "UV_DEFAULT_INDEX" not in uv_environment()


@pytest.mark.parametrize(("megabytes", "ranges"), [(200, True), (2600, True), (20, False)])
def test_metadata_is_read_from_the_end_of_a_wheel(tmp_path, caplog, megabytes, ranges):
    wheel = write_placeholder(tmp_path / "wheel", "torch", "2.9.1+rocm7", ["sympy"], megabytes, members=12_000)
    write_index(tmp_path / "index", {"torch-2.9.1+rocm7-py3-none-any.whl": wheel})
    with serve(tmp_path / "index", ranges=ranges) as bucket:
        index = SimpleIndex(bucket.url, 60)
        (file,) = index.files("torch")
        assert index.metadata(file) == zipfile.ZipFile(wheel).read("torch-2.9.1+rocm7.dist-info/METADATA")
        assert index.facts(file).size == wheel.stat().st_size
    assert (bucket.sent.total() < 50_000) == ranges
    assert ("all of it is read" in caplog.text) != ranges


@pytest.mark.slow
def test_without_ranges_a_wheel_is_read_for_its_metadata_only_once(world, lock, bucket):
    bucket.ranges = False
    wheel = next(world.index.folder.glob("torch/*.whl"))
    assert lock().packages_of(CELL).rocm == "7.2.4"
    before = wheel.stat()
    wheel.write_bytes(bytes(before.st_size))  # unreadable, though it looks the same from outside
    os.utime(wheel, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert lock().packages_of(CELL).rocm == "7.2.4"
    os.utime(wheel, (0, 0))
    assert "is damaged" in lock().problem_of(CELL).cause


@pytest.mark.slow
def test_a_wheel_without_a_hash_is_downloaded_once_and_checked_from_then_on(world, lock, bucket, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(world.root / "uv"))
    world.index.hashes = False
    version, size = "2.9.1+rocm7.2.4", 3_000_000

    def publish():
        files = torch_files(version) | {"torch/bulk": os.urandom(size)}
        world.index.add("torch", version, files, ["rocm[libraries]==7.2.4"])

    publish()
    locked = lock()
    assert f"torch=={version}" in locked.packages_of(CELL).pins and bucket.sent.total() < 100_000
    installed(world, locked)
    assert size < bucket.sent.total() < 1.2 * size
    recorded = job_of(world, locked).recorded_lock
    assert recorded.packages_of(CELL).first_hashes == {"torch": sha256_of(next(world.index.folder.glob("torch/*.whl")))}

    publish()
    monkeypatch.setenv("UV_CACHE_DIR", str(world.root / "uv-emptied"))
    with pytest.raises(ApexWheelsError, match=r"(?s)has changed since.*torch.*hashes"):
        installed(world, lock())
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(world.root / "another machine"))
    with pytest.raises(ApexWheelsError, match="has changed since"):
        installed(world, recorded)
    assert (installed(world, lock()) / "torch/bulk").exists()


@pytest.mark.slow
def test_the_manifest_keeps_the_first_hashes_and_they_change_no_wheel(world, call):
    world.index.hashes = False
    world.index.add_torch(), world.index.add_rocm()
    call("build")
    (packages,) = world.manifest()["lock"]["packages"].values()
    assert set(packages["first_hashes"]) == {"torch", "rocm", "rocm-sdk-core", "rocm-sdk-devel"}
    replay = shutil.copy(world.result() / "manifest.json", world.root)
    assert "nothing changed" in call("build", env={"APEX_WHEELS_LOCK": replay})
    assert "nothing changed" in call("build")
    assert list(world.manifest()["lock"]["packages"].values()) == [packages]


@pytest.mark.slow
def test_the_lock_covers_what_the_wheel_requires(world, lock, default_index):
    world.push({"requirements.txt": "\ufeffcxxfilt>=0.2  # why\r\n\r\ntorch\r\n", "pyproject.toml": PYPROJECT})
    for name in ("cxxfilt", "tqdm"):
        default_index.add(name, "1")
    locked = lock()
    for name in ("cxxfilt", "tqdm"):
        default_index.add(name, "2")
    site = installed(world, locked, ["cxxfilt", "tqdm"])
    assert (site / "cxxfilt-1.dist-info").is_dir() and (site / "tqdm-1.dist-info").is_dir()


PYPROJECT = '[project]\ndependencies = ["tqdm", "colorama; os_name == \'nt\'"]\n'


def test_a_released_lock_still_installs(world, lock, default_index):
    """Its pins are for several Pythons at once, with markers."""
    default_index.add("helper", "1"), default_index.add("helper", "2"), default_index.add("helper", "3")
    locked = lock()
    ((key, packages),) = locked.packages.items()
    marked = [pin.replace(" --hash", " ; sys_platform == 'linux' --hash", 1) for pin in packages.pins]
    forks = [f"helper==1 ; python_full_version < '{PYTHON}'", f"helper==2 ; python_full_version >= '{PYTHON}'"]
    night(world, MARCH_1)
    site = installed(world, locked.changed(packages={key: packages.changed(pins=(*marked, *forks))}), ["helper"])
    assert (site / "helper-2.dist-info").is_dir() and (site / "rocm_sdk_core-7.2.4.dist-info").is_dir()


def test_settings_that_replaced_amds_indexes_reach_no_host_of_amds_and_lose_no_cell(tmp_path):
    cell = Cell("3.12", "release/2.8", "gfx90a")
    assert "gfx90a from 2.9 on" in exclusion(load_config(tmp_path), cell)
    assert exclusion(load_config(tmp_path, {"environment": {"installed": True}}), cell) is None
    (tmp_path / "apex-wheels.toml").write_text(
        '[indexes.per-family]\nurl = "https://ours.invalid/{family}/"\n[indexes.multi-arch]\nurl = "https://ours.invalid/"\n'
        '[torch."2.11"]\nindex = "multi-arch"\n'
    )
    config = load_config(tmp_path)
    urls = {branch: [index.url for index in config.indexes_of(branch)] for branch in config.torch}
    assert all(len(each) == 1 and "ours.invalid" in each[0] for each in urls.values())
    assert all("ours.invalid" in index.url for index in config.indexes.values())
    assert urls["release/2.11"] == ["https://ours.invalid/"] and exclusion(config, cell) is None


@pytest.mark.slow
def test_every_default_cell_is_locked_from_pages_and_metadata_or_excluded(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        world, bucket = stack.enter_context(amd_world(tmp_path / "amd", nights=3, real_sizes=True))
        for name, value in world.env.items():
            monkeypatch.setenv(name, value)
        world.configure("indexes.stable", url=f"{bucket.url}/{STABLE}/")
        config = load_config(world.home)
        everything = Selection().cells(config)
        cells = buildable(config, everything)
        locked = Planner(Flags(), world.home).lock(cells)
    assert (len(everything), len(cells)) == (300, 280)
    assert [locked.problem_of(cell) for cell in cells if locked.problem_of(cell)] == []
    assert bucket.sent.total() < 50 * 10**6

    def source(torch, gfx, python="3.12"):
        packages = locked.packages_of(Cell(python, torch, gfx))
        return packages.index.removeprefix(bucket.url), packages.torch

    assert source("release/2.9", "gfx90a") == ("/whl-multi-arch/", "2.9.1+rocm7.15.0a20260629")
    assert source("release/2.9", "gfx110X-all", "3.11") == ("/v2/gfx110X-all/", "2.9.1+rocm7.13.0a20260416")
    assert source("release/2.12", "gfx1151") == ("/whl-next/", "2.12.0+rocm10.1.0a20260928")
    assert source("release/2.15", "gfx1151") == ("/stable/whl-next/", "2.15.0+rocm10.1.0")
    assert source("nightly", "gfx90a", "3.13") == ("/whl-next/", "2.15.0a0+rocm10.1.0a20260928")
    assert source("nightly", "gfx1151", "3.13") == ("/whl-next/", "2.15.0a0+rocm10.1.0a20260930")
