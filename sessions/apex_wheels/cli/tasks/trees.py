"""`invoke checkout`, `patch`, `hipify` and `save-patches`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from apex_wheels.cli.common import command, print_json, say
from apex_wheels.plan.config import known
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.records.cell import Cell, branch_label
from apex_wheels.system.errors import UsageError

if TYPE_CHECKING:
    from apex_wheels.plan.job import Job
    from apex_wheels.workbench.prepare import Goal, Prepared


def _preparing(goal: "Goal", summary: str) -> Any:
    def prepare(
        python: Sequence[str] = (),
        torch: Sequence[str] = (),
        gfx: Sequence[str] = (),
        project: str = "",
        repo_hashtag: str = "",
        gitrepo_origin: str = "",
        torch_dir: str = "",
        require_related_commit: bool = False,
        installed: bool = False,
        json: bool = False,
    ) -> None:
        from apex_wheels.pipeline.planner import Flags, Planner
        from apex_wheels.workbench.prepare import prepare_tree

        planner = Planner(
            Flags(project, repo_hashtag, gitrepo_origin, torch_dir, require_related_commit, installed=installed)
        )
        cells = _one_for_each_branch(planner.cells(Selection.parse(planner.setup.config, python, torch, gfx)))
        if json and len(cells) > 1:
            raise UsageError("With --json, name one torch branch.")
        recipes = planner.setup.config.projects
        needs_torch = goal == "hipify" and any(recipes[name].hipify == "torch" for name in planner.projects)
        lock = planner.lock(cells, with_packages=needs_torch)
        jobs = [job for job in planner.jobs(lock, cells) if job.project.name in planner.projects or not project]
        if json:
            print_json(_as_json([(job, prepare_tree(job, goal)) for job in jobs]))
        else:
            for job in jobs:
                _show(job, prepare_tree(job, goal))

    prepare.__name__, prepare.__doc__ = goal, summary
    return command()(prepare)


checkout = _preparing("checkout", "Check the project out at the commit that the torch branch pins.")
patch = _preparing("patch", "Check out, then apply the patch series: all of them or none.")
hipify = _preparing("hipify", "Check out and patch, then convert CUDA to HIP with the branch's own torch.")


def _one_for_each_branch(cells: Sequence[Cell]) -> list[Cell]:
    return list({cell.torch: cell for cell in reversed(cells)}.values())[::-1]


def _show(job: "Job", prepared: "Prepared") -> None:
    for line in prepared.hipified.lines() if prepared.hipified else ():
        say(line)
    for name, source in job.lock.sources_of(job.cell).projects.items():
        say(f"{name}: {source.repo} {source.commit or 'not recorded'}")
    say(f"Tree: {prepared.tree}")


def _as_json(trees: Sequence[tuple["Job", "Prepared"]]) -> dict[str, dict[str, Any]]:
    first = trees[0][0]
    sources = first.lock.sources_of(first.cell).projects
    document = {name: source.model_dump(include={"repo", "commit", "branch"}) for name, source in sources.items()}
    for job, prepared in trees:
        document[job.project.name]["path"] = prepared.tree
        document[job.project.name]["patches"] = [
            {"series": found.series, "name": found.name, "outcome": "applied" if found.commit else "already merged"}
            for found in prepared.state.patches or ()
        ]
        if report := prepared.hipified:
            document[job.project.name] |= {
                "converted": report.converted,
                "leftovers": [vars(found) for found in report.leftovers],
            }
    return document


@command(series="The series that new commits join. Default: the branch's own, such as apex-release2.9")
def save_patches(
    torch: Sequence[str] = (), project: str = DEFAULT_PROJECT.name, series: str = "", json: bool = False
) -> None:
    """Write the prepared tree's commits back to patches/."""
    from apex_wheels.plan.addresses import find_projects
    from apex_wheels.plan.series import branch_series, mark_as_optional, own_patches, read_patches, series_names
    from apex_wheels.system.workspace import exclusive
    from apex_wheels.workbench.save import save_patches as save

    setup = Setup.load()
    workspace = setup.workspace
    # A project without a recipe is known by the tree that was prepared of it.
    prepared = {path.name.rpartition("-")[0]: path for path in sorted(workspace.root.glob("src/[!.]*"))}
    named = find_projects(project, setup.config, workspace, others=prepared)
    name, *more = named.names
    if more:
        raise UsageError("save-patches takes one project at a time.")
    if name not in setup.config.projects and name not in named.by_address:
        config = Setup.load({"projects": {name: {"distribution": name, "submodules": True}}}).config
    else:
        config = Setup.load({"projects": named.recipes}).config
    selected = Selection.parse(config, torch=torch).branches or config.torch
    branches = [branch for branch in selected if workspace.tree(name, branch_label(branch)).is_dir()]
    if not branches:
        raise UsageError(f"There is no prepared tree of {name} for that branch.", "Run `invoke patch` first.")
    if len(branches) > 1:
        raise UsageError(f"There are trees for {', '.join(branches)}.", "Name one with --torch.")
    branch, recipe = branches[0], config.projects[name]
    order = series_names(name, recipe, branch)
    target = known(series, order, "series") if series else branch_series(name, branch)
    tree = workspace.tree(name, branch_label(branch))
    with exclusive(workspace.root / "locks" / tree.name):
        saved = save(tree, workspace.home, read_patches(workspace.home, name, recipe, branch), order, target)
    if target not in setup.config.series_in_use():  # or a build of any other project would call its patches strays
        mark_as_optional(own_patches(workspace.home) / target)
    if json:
        print_json({"written": saved.written, "deleted": saved.deleted})
        return
    lines = [f"Wrote {path}" for path in saved.written]
    lines += [f"Deleted {path}, whose commit is gone. A copy is in {saved.backups}" for path in saved.deleted]
    say("\n".join(lines) or "No patch has changed.")
