"""`invoke status`, `doctor` and `clean`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command, print_json, print_table, say
from apex_wheels.plan.config import known
from apex_wheels.plan.matrix import Selection, split_commas
from apex_wheels.plan.setup import Setup
from apex_wheels.projects import DEFAULT_PROJECT
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.workspace import typed_path, write_atomic

if TYPE_CHECKING:
    from apex_wheels.consumer.advice import Advice
    from apex_wheels.consumer.doctor import Finding

_AREAS = ("build", "test", "publish")


@command(
    project="Show only these projects, with commas between them",
    markdown="Print Markdown, as for a CI summary",
    junit="Also write JUnit XML to this file, with one case for each cell",
    require_tests="Count a cell as failed if its family's runner gave no verdict, or its set cannot be published",
)
def status(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    require_tests: bool = False,
    junit: str = "",
    markdown: bool = False,
    json: bool = False,
) -> None:
    """Show each cell's stage, outcome, time and log. Fails if a planned cell failed or never reported."""
    from apex_wheels.nightly import reports
    from apex_wheels.nightly.status import as_json, held_to_settings, tally
    from apex_wheels.records.result import read_results

    setup = Setup.load()
    selection, lock = setup.select(python, torch, gfx, project), setup.replayed_lock()
    results = read_results(setup.workspace, lock, selection.includes)
    statuses = [held_to_settings(result, setup.config, require_tests=require_tests) for result in results]
    if lock and not statuses:
        raise UsageError("The lock has none of the selected cells.", "`invoke matrix` lists them.")
    if junit:
        write_atomic(typed_path(junit), reports.junit(statuses))
    if json:
        print_json([as_json(each) for each in statuses])
    elif not statuses:
        say(f"No such cell was planned or built in {setup.workspace.root}.")
    elif markdown:
        say(reports.markdown(statuses))
    else:
        print_table(*reports.grid(statuses))
        say("")
        print_table(*reports.details(statuses))
        say(f"\n{tally(statuses)}")
    if failed := [each for each in statuses if each.failed]:
        raise StageFailed(
            f"{len(failed)} of {len(statuses)} cells did not pass: {tally(failed)}.",
            "docs/how-to/troubleshoot.md says what each outcome means, and how to replay a cell.",
        )


@command(
    repeatable=("need",),
    need="What must work: build, test or publish. By default all three are shown, and only build must work",
    interpreter="Examine torch and apex, or the --project, in this Python instead of this machine",
    upstream="Instead of examining this machine, ask the origins and indexes what each cell would get",
    channel="The channel to check for publishing, or to take the install line from",
    to="That channel's root, a folder or s3://bucket/prefix, instead of the configured one",
)
def doctor(
    python: Sequence[str] = (),
    torch: Sequence[str] = (),
    gfx: Sequence[str] = (),
    project: str = "",
    installed: bool = False,
    need: Sequence[str] = (),
    interpreter: str = "",
    upstream: bool = False,
    channel: str = "",
    to: str | None = None,
    json: bool = False,
) -> None:
    """Say what this machine lacks to build, test or publish, or what is wrong with an installed wheel."""
    if upstream:
        if need or interpreter or channel or to:
            raise UsageError("--upstream takes only --python, --torch, --gfx, --project and --installed.")
        from apex_wheels.cli.upstream import report_upstream

        report_upstream((python, torch, gfx), project, installed, json)
        return
    advice = None
    if interpreter:
        if python or torch or installed or need:
            raise UsageError("--interpreter takes only --project, --gfx, --channel and --to.")
        findings, advice = _installation(interpreter, project, gfx, channel, to)
        lacking = [each for each in findings if not each.ok]
    else:
        areas = [known(word, _AREAS, "value of --need") for word in split_commas(need)]
        findings = _machine(areas or _AREAS, (python, torch, gfx), project, installed, channel, to)
        lacking = [each for each in findings if not each.ok and each.area in (areas or ["build"])]
    if json:
        checks = [asdict(each) for each in findings]
        print_json({"ok": not lacking, "checks": checks, "install": asdict(advice) if advice else None})
    else:
        for each in findings:
            say(f"{'ok   ' if each.ok else 'LACKS'} {each.area}: {each.subject}: {each.detail}")
            if each.fix:
                say(f"      Fix: {each.fix}")
        if advice:
            say("\n".join(filter(None, ["\nThe line that fits:", advice.command, advice.uv, advice.note])))
    if lacking:
        raise StageFailed(f"These checks failed: {', '.join(dict.fromkeys(each.subject for each in lacking))}.")


def _machine(
    areas: Sequence[str],
    axes: tuple[Sequence[str], Sequence[str], Sequence[str]],
    project: str,
    installed: bool,
    channel: str,
    to: str | None,
) -> "list[Finding]":
    from apex_wheels.consumer import doctor as checks
    from apex_wheels.pipeline.planner import Flags, Planner
    from apex_wheels.publish.destination import Destination

    planner = Planner(Flags(project=project, installed=installed), wait=False)
    config, workspace = planner.setup.config, planner.setup.workspace
    selection = Selection.parse(config, *axes)
    cells = planner.cells(selection) if {"build", "test"} & set(areas) else []
    findings: list[Finding] = []
    if "build" in areas:
        findings += checks.to_build(config, workspace, cells, lambda: planner.lock(cells))
    if "test" in areas:
        findings += checks.to_test(config, cells)
    if "publish" in areas:
        name = known(channel or "dev", config.channels, "channel")
        findings += checks.to_publish(Destination.choose(config, workspace, name, to))
    return findings


def _installation(
    interpreter: str, project: str, gfx: Sequence[str], channel: str, to: str | None
) -> "tuple[list[Finding], Advice]":
    from apex_wheels.consumer.advice import advise, readable_channels, verdicts_on_installed
    from apex_wheels.consumer.environment import distributions_named, find_user
    from apex_wheels.consumer.installation import examine_projects
    from apex_wheels.plan.this_machine import machine_family
    from apex_wheels.publish.destination import Destination
    from apex_wheels.publish.lines import ALL

    setup = Setup.load()
    config = setup.config
    user = find_user(config, gfx, interpreter)
    user = replace(user, families=user.families or [machine_family(config)], keeps_torch=False)
    names = [channel or "dev"] if channel or to else ["release", "nightly", "dev"]
    destinations = [
        Destination.choose(config, setup.workspace, known(name, config.channels, "channel"), to) for name in names
    ]
    projects = distributions_named(project or DEFAULT_PROJECT.name, config)
    with readable_channels(destinations, user.families) as channels:
        if ALL in projects:
            projects = next(filter(None, map(user.all_projects, channels)), [])
        if not projects:
            raise UsageError("No channel has a project for this GPU.", "Name the projects, or the channel with --to.")
        findings = examine_projects(user.python, user.chips, config, projects)
        findings += verdicts_on_installed(user, channels, projects)
        return findings, advise(user, config, channels, projects)


@command(caches="Also empty the caches that work folders share: environments, SDKs, git and compiled objects")
def clean(caches: bool = False, dry: bool = False, json: bool = False) -> None:
    """Free the disk. Keeps edited trees, wheels that are not yet published, and whatever a run is using."""
    from apex_wheels.nightly.clean import Cleaner

    cleaner = Cleaner(Setup.load().workspace, dry=dry)
    items = [*cleaner.work_folder(), *(cleaner.caches() if caches else ())]
    freed = sum(item.size for item in items if not item.spared)
    if json:
        print_json({"dry": dry, "freed": freed, "items": [asdict(item) for item in items]})
        return
    verb = "would remove" if dry else "removed"
    rows = [(_size(i.size), str(i.path), f"spared: {i.spared}" if i.spared else verb) for i in items]
    if rows:
        print_table(("Size", "Folder", ""), rows)
    say(f"{'Would free' if dry else 'Freed'} {_size(freed)}." + ("" if caches else " --caches empties the caches too."))


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
