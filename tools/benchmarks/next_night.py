"""Indexes on which the mirror's torch, and perhaps its SDK, have been built again under a new version."""

import io
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tools.mirror import torch_wheel
from tools.mirror.dists import Member, dists_in, write_sdist, write_wheel
from tools.mirror.index import write_index
from tools.mirror.sdk import MULTI_ARCH, build_sdk
from tools.mirror.toolchain import HIP_VERSION, ROCM_VERSION, build_toolchain

_NEW_TORCH = {torch_wheel.VERSION: f"2.9.2+rocm{ROCM_VERSION}"}
_NEW_SDK = {torch_wheel.VERSION: "2.9.2+rocm7.2.5", ROCM_VERSION: "7.2.5"}
_HIP_BUILD = HIP_VERSION.rpartition(".")[2]


def mirrored_dists(pythons: Sequence[str]) -> list[Path]:
    """The mirror's real packages. Ask for them while APEX_WHEELS_CACHE is still the one that holds them."""
    sdk = build_sdk(build_toolchain())
    folders = (sdk, sdk / MULTI_ARCH, *map(torch_wheel.build_torch, pythons))
    return [dist for folder in folders for dist in dists_in(folder)]


def write_next_index(folder: Path, dists: Sequence[Path], *, new_sdk: bool) -> str:
    """Returns the index's address. torch keeps its headers. A new SDK has another HIP version in its own."""
    changes, files = _NEW_SDK if new_sdk else _NEW_TORCH, folder / "files"
    files.mkdir(parents=True)
    issued = [dist if _changed(dist.name, changes) == dist.name else _reissue(dist, files, changes) for dist in dists]
    write_index(folder / "index", {dist.name: dist for dist in issued})
    return (folder / "index").as_uri()


def _changed(text: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def _reissue(dist: Path, folder: Path, changes: Mapping[str, str]) -> Path:
    name, version, *tag = _changed(dist.name, changes).removesuffix(".whl").removesuffix(".tar.gz").split("-")
    if not tag:
        with tarfile.open(dist) as sdist:
            texts = {entry.name.partition("/")[2]: sdist.extractfile(entry).read().decode() for entry in sdist}
        return write_sdist(folder, name, version, {path: _changed(text, changes) for path, text in texts.items()})
    with zipfile.ZipFile(dist) as wheel:
        info = next(wheel.read(path).decode() for path in wheel.namelist() if path.endswith(".dist-info/METADATA"))
        members = _members(wheel, changes)
        return write_wheel(folder, name, version, members, info=_changed(info, changes), tag="-".join(tag))


def _members(wheel: zipfile.ZipFile, changes: Mapping[str, str]) -> Iterator[Member]:
    for entry in wheel.infolist():
        if ".dist-info/" in entry.filename:
            continue
        content = wheel.read(entry)
        if entry.filename == "torch/version.py":
            content = _changed(content.decode(), changes).encode()
        if entry.filename.endswith("_devel.tar"):  # the lengths stay, so the archive stays whole
            for mark in ("HIP_VERSION_PATCH ", "HIP_VERSION_PATCH="):
                assert f"{mark}{_HIP_BUILD}".encode() in content
                content = content.replace(f"{mark}{_HIP_BUILD}".encode(), f"{mark}{int(_HIP_BUILD) + 1}".encode())
        yield Member(entry.filename, io.BytesIO(content), entry.external_attr >> 16 & 0o777)
