"""From upstream's wheel to ours: paired with its torch, free of this machine, and the same bytes every time."""

import email.parser
import email.policy
import os
import re
import sys
import sysconfig
import tarfile
from email.message import Message
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from apex_wheels.binary.libraries import host_libraries
from apex_wheels.package.left_out import FOR_DEVELOPERS, refuse_left_out_modules
from apex_wheels.package.loadable import import_torch_first, mend_search_paths
from apex_wheels.package.requirements import wheel_requirements
from apex_wheels.package.sbom import add_sbom
from apex_wheels.plan.inputs import EPOCH
from apex_wheels.plan.metadata import project_name_of
from apex_wheels.plan.switches import switch_advice
from apex_wheels.plan.torch_sources import TorchSource
from apex_wheels.projects import Project, project_named
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.recipe import Recipe
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed

DEBUG_ARCHIVE = "debug-info.tar.gz"
_USES_SETUPTOOLS = re.compile(
    rb"^\s*(from|import) +(setuptools|distutils|pkg_resources|torch\.utils(\.| +import +)cpp_extension)", re.MULTILINE
)
_HEADERS = email.policy.default.clone(utf8=True, max_line_length=0, refold_source="none")


def make_portable(project: Project, recipe: Recipe, tree: Path, folder: Path, log: Path) -> None:
    """Mend what would keep the unpacked wheel from loading elsewhere, and refuse what cannot be mended."""
    libraries = list(host_libraries(folder))
    mend_search_paths(libraries, log)
    if not (recipe.jit_loader or project.provides_torch):  # apex's runtime sees to it
        import_torch_first(folder, libraries)
    if not (recipe.pin == "related-commits" or project.provides_torch):  # their makers choose what ships
        refuse_left_out_modules(recipe.folder_in(tree), folder)
    if is_pure(project, recipe, folder):
        _refuse_if_kernels_were_skipped(project, recipe, tree, folder)


def set_debug_info_aside(objcopy: str, folder: Path, results: Path, log: Path) -> None:
    with tarfile.open(results / DEBUG_ARCHIVE, "w:gz", compresslevel=1) as debug_archive:
        for library in host_libraries(folder):
            symbols = folder.with_name(f"{library.name}.debug")
            process.run([objcopy, "--only-keep-debug", library, symbols], log=log)
            process.run([objcopy, "--strip-unneeded", library], log=log)
            debug_archive.add(symbols, f"{library.relative_to(folder)}.debug")


def pack(
    folder: Path, version: Version, manifest: Manifest, torch: TorchSource, platform_tag: str | None, log: Path
) -> Path:
    """A pure wheel has no `platform_tag`. It holds nothing that we compiled, so it gets no bill of materials."""
    (dist_info,) = folder.glob("*.dist-info")
    _rewrite_metadata(dist_info, version, manifest, torch, pure=platform_tag is None)
    if platform_tag:
        add_sbom(folder, manifest, version)
        python = f"cp{manifest.python.replace('.', '')}"
        _set_tag(dist_info, f"{python}-{python}-{platform_tag}")
    stem = f"{project_name_of(manifest.recipe.distribution)}-{version}"
    for special in (dist_info, *folder.glob("*.data")):
        special.rename(special.with_name(stem + special.suffix))
    return _zip(folder, log)


def _rewrite_metadata(dist_info: Path, version: Version, manifest: Manifest, torch: TorchSource, *, pure: bool) -> None:
    assert manifest.ops
    metadata = _read_headers(dist_info / "METADATA")
    if canonicalize_name(str(metadata["Name"])) != canonicalize_name(manifest.recipe.distribution):
        raise StageFailed(f"The tree built a wheel of {metadata['Name']}, not of {manifest.recipe.distribution}.")
    metadata.replace_header("Version", str(version))
    declared = [str(line) for line in metadata.get_all("Requires-Dist", [])]
    scripts = (script.read_bytes() for script in dist_info.parent.rglob("*.py"))
    uses_setuptools = manifest.ops.style == "jit" or any(map(_USES_SETUPTOOLS.search, scripts))
    if project_named(manifest.project).provides_torch:  # torch itself says for which Pythons it needs them
        uses_setuptools = False
    del metadata["Requires-Dist"]
    for line in wheel_requirements(manifest, torch, declared, is_pure=pure, uses_setuptools=uses_setuptools):
        metadata["Requires-Dist"] = line
    if manifest.jit_only:
        summary = f"JIT-only build: compiles its kernels on first use. {metadata['Summary'] or ''}"
        del metadata["Summary"]
        metadata["Summary"] = summary.strip()
    _write_headers(dist_info / "METADATA", metadata)


def _set_tag(dist_info: Path, tag: str) -> None:
    headers = _read_headers(dist_info / "WHEEL")
    del headers["Tag"]
    headers["Tag"] = tag
    _write_headers(dist_info / "WHEEL", headers)


def _zip(folder: Path, log: Path) -> Path:
    """Make the wheel, with a new RECORD, and with modes and dates that are the same on every machine."""
    for record in folder.glob("*.dist-info/RECORD"):
        record.unlink()
    for path in folder.rglob("*"):  # the files that we added have this user's umask
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    output = folder.with_name("packed")
    output.mkdir()
    env = {**os.environ, "SOURCE_DATE_EPOCH": EPOCH}
    process.run([sys.executable, "-m", "wheel", "pack", "--dest-dir", output, folder], env=env, log=log)
    return next(output.glob("*.whl"))


def native_platform_tag() -> str:
    return re.sub(r"[-.]", "_", sysconfig.get_platform())


def is_pure(project: Project, recipe: Recipe, folder: Path) -> bool:
    """Whether the project made a wheel for any platform, and that is true."""
    if recipe.ops or project.provides_torch:
        return False
    (dist_info,) = folder.glob("*.dist-info")
    tags = _read_headers(dist_info / "WHEEL").get_all("Tag", [])
    return all(str(tag).endswith("-any") for tag in tags) and not any(host_libraries(folder))


def _refuse_if_kernels_were_skipped(project: Project, recipe: Recipe, tree: Path, folder: Path) -> None:
    """A pure wheel may ship GPU sources, to compile them when they are first used."""
    root, shipped = recipe.folder_in(tree), {path.name for path in folder.rglob("*")}
    sources = [path.relative_to(root) for path in sorted(root.rglob("*")) if path.suffix in (".cu", ".hip")]
    skipped = [path for path in sources if path.name not in shipped and FOR_DEVELOPERS.isdisjoint(path.parts)]
    if skipped and recipe.required_gpu_code:
        advice = switch_advice(project.name, recipe, tree)
        raise StageFailed(
            f"The project has GPU sources such as {skipped[0]}, but it made a pure-Python wheel without them.",
            f"{advice}If that is meant, set `gpu_libraries = []` under [projects.{project}].",
        )


def _read_headers(path: Path) -> Message:
    return email.parser.Parser(policy=_HEADERS).parsestr(path.read_text(encoding="utf-8"), headersonly=True)


def _write_headers(path: Path, headers: Message) -> None:
    lines = "".join(f"{name}: {value}\n" for name, value in headers.raw_items())
    path.write_text(f"{lines}\n{headers.get_payload() or ''}", encoding="utf-8")
