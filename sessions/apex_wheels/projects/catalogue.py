"""The packaged recipes, with how far each has been run."""

from dataclasses import dataclass
from pathlib import Path

from apex_wheels.projects import PROJECTS
from apex_wheels.system.model import read_json

_RUNS = Path(__file__).with_name("runs.json")


@dataclass(frozen=True)
class RecipeSummary:
    name: str
    version: str | None  # None: it follows the torch branch
    built_for: tuple[str, ...]  # the GPU targets for which the real source has compiled and passed the audit
    tested_on: tuple[str, ...]  # the GPUs on which its wheel has passed
    note: str


def catalogue() -> list[RecipeSummary]:
    runs = read_json(_RUNS)
    listings = []
    for project in PROJECTS:
        recipe = project.recipe_table()
        run = runs.get(project.name, {})
        listings.append(
            RecipeSummary(
                name=recipe["distribution"],
                version=recipe.get("version"),
                built_for=tuple(run.get("built_for", ())),
                tested_on=tuple(run.get("tested_on", ())),
                note=run.get("note", ""),
            )
        )
    return listings
