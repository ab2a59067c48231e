"""An index's requirements files: one for each project and torch branch, and one for all projects of a branch."""

from collections.abc import Mapping, Sequence

from apex_wheels.publish.lines import ALL, ONLY_INSTALLED_TORCH, InstallLines, Offer, requirements_name, shared_name
from apex_wheels.publish.sets import Stock


def sets_in_file(stock: Stock, project: str, branch: str) -> dict[str, list[Offer]]:
    """What the file of this project, or of `ALL`, installs in each Python."""
    sets = stock.newest_sets(stock.projects(branch) if project == ALL else [project], branch)
    # The option that keeps an installed torch holds for a whole file, and forbids a torch that the file names.
    bringing_torch = {python: wheels for python, wheels in sets.items() if InstallLines(wheels).torch.files}
    if bringing_torch:
        return {python: wheels for python, wheels in sets.items() if not InstallLines(wheels).needs_installed_torch}
    return sets


def requirements_files(stock: Stock, staging: bool, revisions: Mapping[str, int]) -> dict[str, bytes]:
    """By name. A file whose wheels are all withdrawn stays, and fails. `revisions` are those of the projects' pages."""
    listed = [offer for offer in stock.listed if offer.staging == staging and shared_name(offer.entry)]
    files = {}
    for project, branch in {(name, each.origin.branch) for each in listed for name in (each.entry.project, ALL)}:
        sets = sets_in_file(stock, project, branch)
        # A file must never return to earlier bytes, or a slow writer's condition on its ETag would hold.
        follows_others = project == ALL or any(stock.needs(each) for each in listed if each.entry.project == project)
        revision = sum(revisions.values()) if follows_others else revisions.get(project, 0)
        lines = [f"# Written by apex-wheels, revision {revision}. It changes when a newer wheel is published."]
        lines += _remarks(stock, project, branch, sets)
        lines += _requirements(sets)
        lines.append(_dead_end(project, list(sets), listed[0].index_url))
        files[requirements_name(project, branch)] = "\n".join([*lines, ""]).encode()
    return files


def _remarks(stock: Stock, project: str, branch: str, sets: Mapping[str, Sequence[Offer]]) -> list[str]:
    remarks = [f"# Python {python}: {text}" for python, wheels in sets.items() if (text := stock.compromise(wheels))]
    if project == ALL and (absent := stock.absent_from(branch)):
        remarks.append(f"# It leaves out {', '.join(absent)}, of which no wheel is offered for this torch branch.")
    if project == ALL and not sets and stock.projects(branch):
        remarks.append(f"# No one torch has all projects. {stock.newest_torches(branch)}")
    return remarks


def _requirements(sets: Mapping[str, Sequence[Offer]]) -> list[str]:
    by_python = {python: InstallLines(wheels) for python, wheels in sets.items()}
    options = [ONLY_INSTALLED_TORCH] if any(lines.needs_installed_torch for lines in by_python.values()) else []
    return options + [
        f'{line} ; python_version == "{python}"' for python, lines in by_python.items() for line in lines.requirements
    ]


def _dead_end(project: str, pythons: Sequence[str], index_url: str) -> str:
    """Fails in any other Python, with an address that says why. A bare name would let another index answer."""
    name = project.replace("-", "_")
    marker = " and ".join(f'python_version != "{python}"' for python in pythons)
    why = "no-torch-has-all-projects-for-this-python" if project == ALL else "no-wheel-for-this-python"
    line = f"{project} @ {index_url}{why}/{name}-0-py3-none-any.whl"
    return f"{line} ; {marker}" if marker else line
