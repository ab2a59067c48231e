"""`invoke checkout`, `patch`, `hipify`, `save-patches` and `check-patches`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from apex_wheels.cli.common import command, print_json, print_table, say
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.projects import DEFAULT_PROJECT

if TYPE_CHECKING:
    from apex_wheels.records.tree_state import AppliedPatch
    from apex_wheels.workbench.patch_check import PatchCheck
    from apex_wheels.workbench.prepare import Goal, Prepared

_BUILD_ONLY = ("source_dir", "ops", "skip_ops", "jobs")


@command(without=_BUILD_ONLY)
def checkout(cell_flags: CellFlags, flags: Flags, json: bool = False) -> None:
    """Check the project out at the commit that the torch branch pins."""
    _prepare("checkout", cell_flags, flags, json)


@command(without=_BUILD_ONLY)
def patch(cell_flags: CellFlags, flags: Flags, json: bool = False) -> None:
    """Check out, then apply the patch series: all of them or none."""
    _prepare("patch", cell_flags, flags, json)


@command(without=_BUILD_ONLY)
def hipify(cell_flags: CellFlags, flags: Flags, json: bool = False) -> None:
    """Check out and patch, then convert CUDA to HIP with the branch's own torch."""
    _prepare("hipify", cell_flags, flags, json)


def _prepare(goal: "Goal", cell_flags: CellFlags, flags: Flags, json: bool) -> None:
    from apex_wheels.workbench.prepare import jobs_to_prepare, prepare_tree

    jobs = jobs_to_prepare(cell_flags, flags, goal, one_branch=json)
    if json:
        print_json(_trees_as_json([prepare_tree(job, goal) for job in jobs]))
    else:
        for job in jobs:
            _show_tree(prepare_tree(job, goal))


def _show_tree(prepared: "Prepared") -> None:
    if prepared.hipified:
        for line in prepared.hipified.lines():
            say(line)
    for name, source in prepared.sources.items():
        say(f"{name}: {source.repo} {source.commit or 'not recorded'}")
    say(f"Tree: {prepared.tree}")


def _trees_as_json(trees: Sequence["Prepared"]) -> dict[str, dict[str, Any]]:
    sources = trees[0].sources
    document = {name: source.model_dump(include={"repo", "commit", "branch"}) for name, source in sources.items()}
    for prepared in trees:
        entry = document[prepared.job.project.name]
        entry["path"] = prepared.tree
        entry["patches"] = _patches_as_json(prepared.state.patches or ())
        if prepared.hipified:
            entry["converted"] = prepared.hipified.converted
            entry["leftovers"] = [vars(leftover) for leftover in prepared.hipified.leftovers]
    return document


def _patches_as_json(patches: Sequence["AppliedPatch"]) -> list[dict[str, str]]:
    return [
        {"series": each.series, "name": each.name, "outcome": "applied" if each.commit else "already merged"}
        for each in patches
    ]


@command(series="The series that new commits join. Default: the branch's own, such as apex-release2.9")
def save_patches(
    torch: Sequence[str] = (), project: str = DEFAULT_PROJECT.name, series: str = "", json: bool = False
) -> None:
    """Write the prepared tree's commits back to patches/."""
    from apex_wheels.workbench.save import save_project

    saved = save_project(project, torch, series)
    if json:
        print_json({"written": saved.written, "deleted": saved.deleted})
        return
    lines = [f"Wrote {path}" for path in saved.written]
    lines += [f"Deleted {path}, whose commit is gone. A copy is in {saved.backups}" for path in saved.deleted]
    say("\n".join(lines) or "No patch has changed.")


@command()
def check_patches(torch: Sequence[str] = (), project: str = "", json: bool = False) -> None:
    """Try the patches on every branch's commit, without installing or compiling anything."""
    from apex_wheels.workbench.patch_check import check_branches, require_all_apply

    checks = check_branches(torch, project)
    if json:
        print_json([_check_as_json(check) for check in checks])
    else:
        print_table(("Branch", "Project", "Commit", "Patches"), map(_check_as_row, checks))
    require_all_apply(checks)


def _check_as_json(check: "PatchCheck") -> dict[str, object]:
    return {
        "torch": check.job.cell.torch,
        "project": check.job.project.name,
        "commit": check.commit,
        "patches": _patches_as_json(check.patches),
        "error": check.error.cause if check.error else None,
    }


def _check_as_row(check: "PatchCheck") -> tuple[str, ...]:
    from apex_wheels.source.patch import describe_patches

    patches = "failed" if check.error else describe_patches(check.patches)
    return check.job.cell.torch, check.job.project.name, (check.commit or "")[:12], patches
