"""Result folders as a build leaves them, with small real wheels."""

import base64
import functools
import hashlib
import zipfile
from datetime import UTC, datetime
from pathlib import Path

from apex_wheels.plan.config import load_config
from apex_wheels.plan.todays_checks import todays_checks
from apex_wheels.projects import project_named
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import TOOL, Lock, LockedCell, Packages, Source, Sources
from apex_wheels.records.manifest import MANIFEST_NAME, Manifest, Ops, Stage, WheelFile
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import Build
from apex_wheels.records.smoke import SMOKE_NAME, Gpu, SmokeRecord
from apex_wheels.system.workspace import sha256_of

VERSION = "1.9.0+rocm.7.2.4.stable.torch.2.9.1.stable.src.1432.20251120123456.g267d3973.gfx94x.dcgpu.1a2b3c4d5e"
TORCH = "2.9.1+rocm7.2.4"


def make_wheel(
    folder, name, version, *, tag="py3-none-any", requires=(), extras=(), payload=b"", pythons=">=3.10", files=None
):
    """An installable wheel. The same arguments give the same bytes."""
    info = f"{name}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", *([f"Requires-Python: {pythons}"] if pythons else [])]
    headers += [f"Provides-Extra: {extra}" for extra in extras] + [f"Requires-Dist: {line}" for line in requires]
    files = (files or {}) | {
        f"{name}/__init__.py": f"VERSION = {version!r}\n".encode(),
        f"{name}/payload.bin": payload,
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n".encode(),
    }
    rows = [
        f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for path, data in files.items()
    ]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in files.items():
            archive.writestr(zipfile.ZipInfo(member), data)
    return path


@functools.cache
def _usual_config():
    return load_config(Path(__file__).parent)


def make_lock(cells, *, projects=("apex",), source=None, packages=None):
    origin = Source(repo="https://example.invalid/source.git", commit="a" * 40, chosen_by="pin")
    origin, checks = origin.changed(**(source or {})), {"checks": {"sums": "assert torch.ones(2).sum() == 2"}}
    return Lock(
        created=datetime.now(UTC),
        tool=Source(repo="", commit=None),
        tool_version="0.1.0",
        projects=projects,
        recipes={
            name: Recipe(distribution={"pytorch": "torch"}.get(name, name), origin=origin.repo, smoke=checks)
            for name in projects
        },
        build=Build(),
        families={cell.gfx: _usual_config().families[cell.gfx] for cell in cells},
        sources={"only": Sources(projects=dict.fromkeys(projects, origin))},
        packages={"only": Packages(**{"torch": TORCH, "rocm": "7.2.4"} | (packages or {}))},
        cells={
            cell.name: LockedCell(python=cell.python, torch=cell.torch, gfx=cell.gfx, sources="only", packages="only")
            for cell in cells
        },
    )


def _asked(home, manifest):
    """As a test under the settings in `home` records it."""
    has_checks = any("smoke" in path.read_text() for path in home.glob("apex-wheels.toml"))
    checks = todays_checks(load_config(home) if has_checks else _usual_config(), manifest)
    return checks.asked(project_named(manifest.project).checks)


def make_result(
    dist,
    python="3.12",
    torch="release/2.9",
    gfx="gfx94X-dcgpu",
    *,
    version=VERSION,
    smoke="passed",
    reason="",
    gpu="AMD Instinct MI300X",
    audit="passed",
    project="apex",
    jit_only=False,
    requires=(),
    payload=b"",
    pythons=">=3.10",
    files=None,
    jit=(),
    built_against=None,
    record=None,
    mends=None,
    pure=False,
    **lock_options,
):
    """Write one cell's result under `dist`, replacing an earlier one, and give its wheel's path."""
    cell = Cell(python, torch, gfx)
    lock = make_lock([cell], **{"projects": (project,)} | lock_options)
    folder = dist / cell.name if project == "apex" else dist / cell.name / project
    for old in [*folder.glob("*.whl"), *folder.glob(SMOKE_NAME)]:
        old.unlink()
    name, interpreter = lock.recipes[project].distribution, "py3" if pure else "cp" + python.replace(".", "")
    own_torch = built_against and Manifest.read(built_against.with_name(MANIFEST_NAME)).wheel
    torch_version = own_torch.version if own_torch else lock.packages["only"].torch
    needs = [*requires, *([] if name == "torch" else [f"torch=={torch_version}"])]
    wheel = make_wheel(
        folder,
        name,
        version,
        tag=f"{interpreter}-none-any",
        requires=needs,
        payload=payload,
        pythons=pythons,
        files=files,
    )
    sha256 = sha256_of(wheel)
    manifest = Manifest(
        cell=cell.name,
        project=project,
        python=python,
        torch=torch,
        gfx=gfx,
        started=datetime.now(UTC),
        sources={**lock.sources["only"].projects, TOOL: lock.tool},
        ops=Ops(style="jit", prebuilt=() if jit_only else ("amp_C",), jit=jit),
        stages={"compile": Stage(outcome="passed"), "audit": Stage(outcome=audit)},
        wheel=WheelFile(name=wheel.name, version=version, sha256=sha256, size=wheel.stat().st_size),
        torch_wheel=own_torch,
        mends=mends or {},
        lock=lock,
    )
    manifest.write(folder / MANIFEST_NAME)
    if smoke:
        device = Gpu(name=gpu, arch=lock.families[gfx].chips[0], driver="6.10") if smoke != "not tested" else None
        SmokeRecord(
            outcome=smoke,
            reason=reason,
            cell=cell.name,
            wheel=wheel.name,
            wheel_sha256=sha256,
            gpu=device,
            finished=datetime.now(UTC),
            asked=_asked(dist.parent.parent, manifest),
        ).changed(**record or {}).write(folder / SMOKE_NAME)
    return wheel
