"""`invoke recipes`."""

from apex_wheels.cli.common import command, print_json, print_table
from apex_wheels.projects.catalogue import RecipeSummary, catalogue

HEADERS = ("Project", "Version", "Built for", "Tested on", "Note")


@command()
def recipes(json: bool = False) -> None:
    """List the packaged recipes, with what each has been built for and tested on."""
    listings = catalogue()
    if json:
        keys = ("name", "version", "built_for", "tested_on")
        print_json([{key: getattr(listing, key) for key in keys} for listing in listings])
    else:
        print_table(HEADERS, map(row_of, listings))


def row_of(listing: RecipeSummary) -> tuple[str, ...]:
    built_for = ", ".join(listing.built_for) or "nothing yet"
    tested_on = ", ".join(listing.tested_on) or "nothing yet"
    return listing.name, listing.version or "by torch branch", built_for, tested_on, listing.note
