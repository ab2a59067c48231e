"""Print what this interpreter is and which torch it has, without the seconds that importing torch takes.

Every build runs this several times. importlib.metadata would take most of its time, so it reads the headers itself.
"""

import importlib.util
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path


def name_and_version(lines: Iterable[str]) -> tuple[str, str]:
    """From a METADATA or PKG-INFO file. A header that is missing gives an empty string."""
    headers: dict[str, str] = {}
    for line in lines:
        if line == "\n" or ("name" in headers and "version" in headers):
            break
        key, _, value = line.partition(":")
        headers.setdefault(key.lower(), value.strip())
    return headers.get("name", ""), headers.get("version", "")


def distributions_in(place: Path) -> Iterator[tuple[str, str]]:
    """The names and versions of what is installed in one entry of sys.path."""
    try:
        children = list(place.iterdir())
    except NotADirectoryError:  # a zipped egg
        from importlib.metadata import distributions

        yield from ((found.metadata["Name"], found.version) for found in distributions(path=[str(place)]))
        return
    except OSError:
        return
    for child in children:
        if child.name.lower().endswith((".dist-info", ".egg-info")) or child.name == "EGG-INFO":
            for file in (child / "METADATA", child / "PKG-INFO", child):
                try:
                    with file.open(encoding="utf-8", errors="replace") as lines:
                        yield name_and_version(lines)
                    break
                except OSError:
                    continue


def installed_packages() -> dict[str, str]:
    """Of two versions of a package, the one that comes first on sys.path counts."""
    found = [distribution for entry in sys.path for distribution in distributions_in(Path(entry))]
    return {name: version for name, version in reversed(found) if name and version}


def describe_torch(packages: dict[str, str]) -> dict[str, object] | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    if "torch" not in packages:
        sys.exit(f"No package metadata was found for the torch in {folder}.")
    declared: dict[str, object] = {"__file__": str(folder / "version.py")}
    exec((folder / "version.py").read_bytes(), declared)
    return {
        **{key: value for key, value in declared.items() if isinstance(value, str) and not key.startswith("_")},
        "folder": str(folder),
        # The distribution's version is what pip compares. PyPI's has no `+cu130`, unlike torch.__version__.
        "version": packages["torch"],
    }


def main() -> None:
    packages = installed_packages()
    description = {
        "executable": sys.executable,
        "version": sys.version.split()[0],
        "standard": sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED"),
        "include": sysconfig.get_path("include"),
        "scripts": sysconfig.get_path("scripts"),
        "site_packages": [path for path in sys.path if path in {*site.getsitepackages(), site.USER_SITE}],
        "packages": packages,
        "torch": describe_torch(packages),
    }
    print(json.dumps(description))


if __name__ == "__main__":
    main()
