"""`invoke status` and `clean`."""

from dataclasses import asdict

from apex_wheels.cli.common import command, print_json, print_table, readable_size, say
from apex_wheels.pipeline.flags import CellFlags
from apex_wheels.plan.setup import Setup
from apex_wheels.system.workspace import typed_path, write_atomic


@command(
    project="Show only these projects, with commas between them",
    markdown="Print Markdown, as for a CI summary",
    junit="Also write JUnit XML to this file, with one case for each cell",
    require_tests="Count a cell as failed if its family's runner gave no verdict, or its set cannot be published",
)
def status(
    cell_flags: CellFlags,
    project: str = "",
    require_tests: bool = False,
    junit: str = "",
    markdown: bool = False,
    json: bool = False,
) -> None:
    """Show each cell's stage, outcome, time and log. Fails if a planned cell failed or never reported."""
    from apex_wheels.nightly import reports
    from apex_wheels.nightly.status import as_json, read_statuses, require_none_failed, tally

    setup = Setup.load()
    statuses = read_statuses(setup, cell_flags.parse_for_results(setup, project), require_tests=require_tests)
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
    require_none_failed(statuses)


@command(caches="Also empty the caches that work folders share: environments, SDKs, git and compiled objects")
def clean(caches: bool = False, dry: bool = False, json: bool = False) -> None:
    """Free the disk. Keeps edited trees, wheels that are not yet published, and whatever a run is using."""
    from apex_wheels.nightly.clean import Cleaner

    cleaner = Cleaner(Setup.load().workspace, dry=dry)
    items = list(cleaner.work_folder())
    if caches:
        items += cleaner.caches()
    freed = sum(item.size for item in items if not item.spared)
    if json:
        print_json({"dry": dry, "freed": freed, "items": [asdict(item) for item in items]})
        return
    verb = "would remove" if dry else "removed"
    rows = [
        (readable_size(item.size), str(item.path), f"spared: {item.spared}" if item.spared else verb) for item in items
    ]
    if rows:
        print_table(("Size", "Folder", ""), rows)
    hint = "" if caches else " --caches empties the caches too."
    say(f"{'Would free' if dry else 'Freed'} {readable_size(freed)}.{hint}")
