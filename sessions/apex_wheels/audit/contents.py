"""What a recipe says that its wheel must hold."""

from fnmatch import fnmatchcase

from apex_wheels.audit.archive import Archive
from apex_wheels.audit.report import Expectation


def content_problems(archive: Archive, expect: Expectation) -> list[str]:
    problems = []
    for pattern in expect.contents:
        if not any(fnmatchcase(name, pattern) for name in archive.members):
            problems.append(f"The recipe's `contents` has {pattern}, and the wheel has no such file.")
    for pattern in expect.gpu_libraries:
        if not any(binary.bundles for binary in archive.binaries if fnmatchcase(binary.path, pattern)):
            which = "No library of the wheel" if pattern == "*" else f"No library that matches {pattern}"
            problems.append(f"{which} holds GPU code, which the recipe's `gpu_libraries` asks for.")
    linked = {name for binary in archive.binaries for name in binary.linkage.needed}
    for pattern in expect.required_libraries:
        if not any(fnmatchcase(name, pattern) for name in linked):
            problems.append(
                f"Nothing in the wheel links to {pattern}, which the recipe's `required_libraries` asks for. "
                "Install that library's development package, and build again."
            )
    return problems
