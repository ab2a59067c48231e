"""The `rocm` package and its rocm-sdk-* parts, for one family or for all."""

import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from tools.mirror import dists, families, runtime, torch_wheel
from tools.mirror.cache import cache_dir, once, recipe
from tools.mirror.dists import Member, file_members, metadata, text_member, write_sdist, write_wheel
from tools.mirror.toolchain import ROCM_VERSION, known_targets

MODULE = sorted(Path(__file__).with_name("rocm_sdk").glob("*.py"))
MULTI_ARCH = "multi-arch"
PYPROJECT = """\
[build-system]
requires = ["setuptools>=70.2.0"]
build-backend = "setuptools.build_meta"
"""
# As AMD's, it names its requirements only in code, so an installer has to build it.
SETUP_PY = """\
from setuptools import setup

setup(
    name="rocm",
    version="{version}",
    packages=["rocm_sdk"],
    package_data={{"rocm_sdk": ["dist.json"]}},
    entry_points={{"console_scripts": ["rocm-sdk = rocm_sdk.__main__:main"]}},
    install_requires=["rocm-sdk-core=={version}"],
    extras_require={extras},
)
"""


def build_sdk(toolchain: Path) -> Path:
    """A cached folder: what all indexes share at its top, and a subfolder for each index."""
    code = [Path(str(file)) for file in (__file__, dists.__file__, families.__file__)]
    key = recipe(*code, *MODULE, toolchain.name, torch_wheel.VERSION)
    return once(cache_dir() / f"sdk-{key}", lambda folder: _fill(folder, toolchain))


def _fill(folder: Path, toolchain: Path) -> None:
    names = (*runtime.LIBRARIES, *runtime.NEEDS, runtime.BRIDGE)
    core = {f"_rocm_sdk_core/lib/{name}": toolchain / "lib" / name for name in names}
    write_wheel(folder, "rocm-sdk-core", ROCM_VERSION, file_members(core))
    _write_devel(folder, toolchain)
    targets = known_targets(toolchain)
    for family, group in families.families_within(targets).items():
        write_rocm(folder / family, group, libraries=f"rocm-sdk-libraries-{family.lower()}")
    write_rocm(folder / MULTI_ARCH, targets, libraries="rocm-sdk-libraries", devices=targets)


def _write_devel(folder: Path, toolchain: Path) -> None:
    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        entry.mtime = dists.TIMESTAMP
        return entry

    tarball = folder / "_devel.tar"
    with tarfile.open(tarball, "w") as archive:
        for path in sorted(toolchain.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    with tarball.open("rb") as content:
        members = [
            text_member("rocm_sdk_devel/__init__.py", ""),
            Member("rocm_sdk_devel/_devel.tar", content),
        ]
        write_wheel(folder, "rocm-sdk-devel", ROCM_VERSION, members)
    tarball.unlink()


def write_rocm(folder: Path, targets: Sequence[str], *, libraries: str, devices: Sequence[str] = ()) -> Path:
    """Write one index's own packages and return `rocm`, which is an sdist as AMD's is.

    The libraries and device packages hold no files: no kernel runs with this SDK.
    """
    folder.mkdir()
    write_wheel(folder, libraries, ROCM_VERSION, [])
    for target in devices:
        device, for_torch = f"rocm-sdk-device-{target}", f"amd-torch-device-{target}"
        write_wheel(folder, device, ROCM_VERSION, [])
        info = metadata(for_torch, torch_wheel.VERSION, [f"{device}=={ROCM_VERSION}"])
        write_wheel(folder, for_torch, torch_wheel.VERSION, [], info=info)
    return write_rocm_sdist(folder, ROCM_VERSION, targets, libraries, devices)


def write_rocm_sdist(
    folder: Path, version: str, targets: Sequence[str], libraries: str, devices: Sequence[str]
) -> Path:
    extras = {"libraries": [f"{libraries}=={version}"], "devel": [f"rocm-sdk-devel=={version}"]}
    for target in devices:
        extras[f"device-{target}"] = [f"rocm-sdk-device-{target}=={version}"]
        extras.setdefault("device-all", []).extend(extras[f"device-{target}"])
    optional = [f'{line}; extra == "{extra}"' for extra, lines in extras.items() for line in lines]
    files = {
        "pyproject.toml": PYPROJECT,
        "setup.py": SETUP_PY.format(version=version, extras=extras),
        "PKG-INFO": metadata("rocm", version, [f"rocm-sdk-core=={version}", *optional]),
        "rocm_sdk/dist.json": json.dumps({"version": version, "targets": ";".join(targets)}),
        **{f"rocm_sdk/{path.name}": path.read_text() for path in MODULE},
    }
    return write_sdist(folder, "rocm", version, files)
