"""An index's requirements files: one for each project and torch branch, and one for all projects of a branch."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote

from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.lines import ALL, ONLY_INSTALLED_TORCH, InstallLines, Offer
from apex_wheels.publish.sets import Stock
from apex_wheels.records.cell import branch_label


def requirements_name(project: str, branch: str) -> str:
    """The file of an index that holds for every Python of one torch branch. `project` may be `ALL`."""
    return f"{project}-{branch_label(branch)}.txt"


def shared_name(entry: Entry) -> str | None:
    """The file of the wheel's project and branch. None if no file can install the wheel."""
    if not entry.origin or entry.torch.unlocated:
        return None
    return requirements_name(entry.project, entry.origin.branch)


def shared_names(entries: Iterable[Entry]) -> set[str]:
    """The requirements files that an index with these wheels has."""
    return {requirements_name(project, branch) for project, branch in _projects_and_branches(entries)}


def shared_command(installer: Sequence[str], index_url: str, name: str) -> str:
    return shlex.join([*installer, "-r", index_url + quote(name)])


def sets_in_file(stock: Stock, project: str, branch: str) -> dict[str, list[Offer]]:
    """What the file of this project, or of `ALL`, installs in each Python."""
    sets = stock.newest_sets(stock.projects(branch) if project == ALL else [project], branch)
    # The option that keeps an installed torch holds for a whole file, and forbids a torch that the file names.
    if any(InstallLines(wheels).torch.files for wheels in sets.values()):
        return {python: wheels for python, wheels in sets.items() if not InstallLines(wheels).needs_installed_torch}
    return sets


def requirements_files(stock: Stock, staging: bool, revisions: Mapping[str, int]) -> dict[str, bytes]:
    """By name. A file whose wheels are all withdrawn stays, and fails. `revisions` are those of the projects' pages."""
    listed = [offer for offer in stock.listed if offer.staging == staging and shared_name(offer.entry)]
    files = {}
    for project, branch in _projects_and_branches(offer.entry for offer in listed):
        sets = sets_in_file(stock, project, branch)
        # A file must never return to earlier bytes, or a slow writer's condition on its ETag would hold.
        follows_others = project == ALL or any(stock.needs(each) for each in listed if each.entry.project == project)
        revision = sum(revisions.values()) if follows_others else revisions.get(project, 0)
        lines = [f"# Written by apex-wheels, revision {revision}. It changes when a newer wheel is published."]
        lines += _remarks(stock, project, branch, sets)
        lines += _requirements(sets)
        lines.append(_line_for_other_pythons(project, list(sets), listed[0].index_url))
        files[requirements_name(project, branch)] = "\n".join([*lines, ""]).encode()
    return files


def _projects_and_branches(entries: Iterable[Entry]) -> set[tuple[str, str]]:
    """One pair for each file."""
    cells = {entry.cell for entry in entries if shared_name(entry)}
    return {(project, cell.branch) for cell in cells for project in (cell.project, ALL)}


def _remarks(stock: Stock, project: str, branch: str, sets: Mapping[str, Sequence[Offer]]) -> list[str]:
    remarks = []
    for python, wheels in sets.items():
        if compromise := stock.compromise(wheels):
            remarks.append(f"# Python {python}: {compromise}")
    if project != ALL:
        return remarks
    if absent := stock.absent_from(branch):
        remarks.append(f"# It leaves out {', '.join(absent)}, of which no wheel is offered for this torch branch.")
    if not sets and stock.projects(branch):
        remarks.append(f"# No one torch has all projects. {stock.newest_torches(branch)}")
    return remarks


def _requirements(sets: Mapping[str, Sequence[Offer]]) -> list[str]:
    by_python = {python: InstallLines(wheels) for python, wheels in sets.items()}
    options = [ONLY_INSTALLED_TORCH] if any(lines.needs_installed_torch for lines in by_python.values()) else []
    return options + [
        f'{line} ; python_version == "{python}"' for python, lines in by_python.items() for line in lines.requirements
    ]


def _line_for_other_pythons(project: str, pythons: Sequence[str], index_url: str) -> str:
    """Fails in any other Python, with an address that says why. A bare name would let another index answer."""
    name = project.replace("-", "_")
    marker = " and ".join(f'python_version != "{python}"' for python in pythons)
    why = "no-torch-has-all-projects-for-this-python" if project == ALL else "no-wheel-for-this-python"
    line = f"{project} @ {index_url}{why}/{name}-0-py3-none-any.whl"
    return f"{line} ; {marker}" if marker else line
