"""A built cell for the smoke test: a stand-in apex wheel, installed beside a stand-in torch."""

import functools
import io
import json
import subprocess
import tarfile
import tempfile
import venv
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import numpy

from apex_wheels.plan.config import load_config
from apex_wheels.projects.apex import Apex
from apex_wheels.records.lock import Lock, Source
from apex_wheels.records.manifest import TESTS_ARCHIVE, Manifest, Ops, Versions, WheelFile
from apex_wheels.records.smoke_spec import SmokeSpec
from apex_wheels.smoke.run import run_smoke
from apex_wheels.system.workspace import sha256_of

FILES = Path(__file__).with_name("smoke_files")
TORCH = "2.9.1+rocm7.2.4"
FAMILY = "gfx94X-dcgpu"
KERNELS = {
    "amp_C": "AdamFunctor",
    "fused_layer_norm_cuda": "cuApplyLayerNorm cuApplyRMSNorm cuComputeGradInput cuComputeGradGammaBeta",
}
NORM_ONLY = {"norm_dtypes": ["float32"]}


@functools.cache
def library(op, kernels=None):
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "op.so")
        defines = [f"-DOP={op}", f'-DKERNELS="{kernels or KERNELS.get(op)}"']
        subprocess.run(["gcc", "-shared", "-fPIC", *defines, FILES / "op.c", "-o", built], check=True)
        return built.read_bytes()


@dataclass
class SmokeCell:
    manifest: Manifest
    folder: Path
    python: Path
    site: Path

    def run(self, toolchain_env=None, **options):
        with mock.patch.object(Apex, "checks", FILES / "tiny_checks"):
            return run_smoke(self.manifest, self.folder, self.python, toolchain_env=toolchain_env or {}, **options)

    def pack_tests(self, files):
        with tarfile.open(self.folder / TESTS_ARCHIVE, "w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))


def smoke_cell(root, *, fault="", spec=NORM_ONLY, gpus=("gfx942:sramecc+:xnack-",), on_import="", files=None, ops=None):
    """`on_import` runs when apex is imported; `files` adds to the wheel, or with None takes from it."""
    venv.create(root / "env", symlinks=True)
    site = next((root / "env").glob("lib/python*/site-packages"))
    for name in (
        "numpy*",
        "pytest",
        "_pytest",
        "pluggy*",
        "iniconfig",
        "packaging",
        "pygments",
        "py.py",
        "xdist",
        "execnet",
    ):
        for part in Path(numpy.__file__).parent.parent.glob(name):
            (site / part.name).symlink_to(part)
    (site / "torch.py").write_bytes((FILES / "numpy_torch.py").read_bytes())
    (site / "torch-2.9.1.dist-info").mkdir()
    (site / "torch-2.9.1.dist-info/METADATA").write_text(f"Name: torch\nVersion: {TORCH}\n")
    (site / "gpus.json").write_text(json.dumps(gpus))

    contents = {
        "apex/__init__.py": (FILES / "numpy_apex.py").read_text() + on_import,
        "apex/fault.txt": fault,
        **{f"{op}.so": library(op) for op in KERNELS},
        **(files or {}),
    }
    wheel = root / "result" / "apex-1.9.0-py3-none-linux_x86_64.whl"
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            if content is not None:
                archive.writestr(name, content)
        archive.extractall(site)
    ops = ops or Ops(style="classic", prebuilt=tuple(KERNELS))
    return SmokeCell(_manifest(root, wheel, SmokeSpec(**spec), ops), wheel.parent, root / "env/bin/python", site)


def _manifest(root, wheel, spec, ops):
    config, now = load_config(root), datetime.now(UTC)
    lock = Lock(
        created=now,
        tool=Source(repo="file:///tool", commit=None),
        tool_version="0",
        projects=("apex",),
        recipes={"apex": config.projects["apex"].changed(smoke=spec, tests=("test", "tests"))},
        build=config.build,
        families={FAMILY: config.families[FAMILY]},
        sources={},
        packages={},
        cells={},
    )
    return Manifest(
        cell=f"3.12-release2.9-{FAMILY}",
        project="apex",
        python="3.12",
        torch="release/2.9",
        gfx=FAMILY,
        started=now,
        sources={},
        versions=Versions(python="3.12.1", torch=TORCH, rocm="7.2.4", compiler="hipcc", host_compiler="g++"),
        ops=ops,
        wheel=WheelFile(name=wheel.name, version="1.9.0", sha256=sha256_of(wheel), size=wheel.stat().st_size),
        lock=lock,
    )
