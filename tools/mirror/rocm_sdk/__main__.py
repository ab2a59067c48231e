"""`python -m rocm_sdk`: the commands of AMD's SDK that a build uses."""

import argparse
import importlib.util
import json
import shutil
import sys
import tarfile
from pathlib import Path

FOLDERS = {"root": "", "bin": "bin", "cmake": "lib/cmake"}


def devel_root() -> Path:
    """Expand the devel tarball on first use, then delete it and bring RECORD up to date."""
    spec = importlib.util.find_spec("rocm_sdk_devel")
    if spec is None or spec.origin is None:
        sys.exit("ERROR: the devel package is not installed. Install rocm[devel].")
    package = Path(spec.origin).parent
    site, tarball = package.parent, package / "_devel.tar"
    root = site / "_rocm_sdk_devel"
    if tarball.exists():  # without a lock, as AMD's does it
        scratch = site / "_rocm_sdk_devel.partial"
        for stale in (scratch, root):
            shutil.rmtree(stale, ignore_errors=True)
        with tarfile.open(tarball) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(scratch)
            names = [member.name for member in archive if not member.isdir()]
        scratch.rename(root)
        _update_record(site, [f"{root.name}/{name},," for name in names])
        tarball.unlink()
    return root


def _update_record(site: Path, rows: list[str]) -> None:
    record = next(site.glob("rocm_sdk_devel-*.dist-info/RECORD"))
    gone = ("rocm_sdk_devel/_devel.tar,", "_rocm_sdk_devel/")
    kept = [row for row in record.read_text().splitlines() if not row.startswith(gone)]
    # Replaced, not edited: uv hard-links installed files to its cache.
    scratch = record.with_name("RECORD.partial")
    scratch.write_text("\n".join([*kept, *rows, ""]))
    scratch.replace(record)


def main() -> None:
    parser = argparse.ArgumentParser(prog="rocm-sdk")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("version")
    commands.add_parser("targets")
    commands.add_parser("init").add_argument("--quiet", action="store_true")
    folders = commands.add_parser("path").add_mutually_exclusive_group(required=True)
    for name, folder in FOLDERS.items():
        folders.add_argument(f"--{name}", dest="folder", action="store_const", const=folder)
    arguments = parser.parse_args()
    if arguments.command == "path":
        print(devel_root() / arguments.folder)
    elif arguments.command == "init":
        root = devel_root()
        if not arguments.quiet:
            print(f"Devel contents expanded to '{root}'")
    else:
        print(json.loads(Path(__file__).with_name("dist.json").read_text())[arguments.command])


if __name__ == "__main__":
    main()
