"""Whether each library of a wheel was linked by this build. A setup.py may download a wheel instead of making one."""

from fnmatch import fnmatchcase
from pathlib import Path

from apex_wheels.binary.libraries import host_libraries
from apex_wheels.compile.cmake import is_driven_by_cmake
from apex_wheels.compile.progress import compiled_files
from apex_wheels.compile.standalone.files import LINKED
from apex_wheels.plan.switches import switch_advice
from apex_wheels.records.recipe import Recipe
from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.findings import listing
from apex_wheels.system.workspace import sha256_of

_CODE_SECTIONS = (".text", ".rodata", ".hip_fatbin", ".nv_fatbin")


def refuse_ready_made(project: str, recipe: Recipe, unpacked: Path) -> None:
    """Raise if the wheel holds a library from elsewhere.

    `unpacked` lies in the build's scratch folder, and is still as the project made it.
    """
    scratch, allowed = unpacked.parent, recipe.ready_made_libraries
    if is_driven_by_cmake(recipe, scratch / "tree") and compiled_files(scratch):  # CMake links without the launcher
        return
    linked = list((scratch / LINKED).glob("*"))
    libraries = {str(path.relative_to(unpacked)): path for path in host_libraries(unpacked)}
    suspects = [name for name in libraries if not any(fnmatchcase(name, pattern) for pattern in allowed)]
    # The second measure is for a project that strips or patches what it has linked.
    for measure in (sha256_of, lambda path: _digest_of_code(path, scratch)):
        ours = set(map(measure, linked)) if suspects else set()
        suspects = [name for name in suspects if not ours or measure(libraries[name]) not in ours]
    if suspects:
        advice = switch_advice(project, recipe, scratch / "tree")
        raise StageFailed(
            f"The wheel holds {listing(suspects)}, which this build did not link. "
            "The project downloaded or copied that instead of compiling it.",
            f"{advice}If the wheel is meant to hold a library from elsewhere, "
            f"name it in `ready_made_libraries` under [projects.{project}].",
        )


def _digest_of_code(library: Path, scratch: Path) -> str:
    code = scratch / "code.bin"
    sections = [f"--only-section={name}" for name in _CODE_SECTIONS]
    copied = process.run(["objcopy", "--output-target=binary", *sections, library, code], check=False)
    return sha256_of(code if copied.ok else library)
