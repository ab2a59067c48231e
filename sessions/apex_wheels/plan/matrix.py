"""Cells: which exist, which are excluded and why, and which the user selected."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from apex_wheels.plan.config import Config, known
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.projects import DEFAULT_PROJECT, Project, torch_builder
from apex_wheels.records.cell import Cell
from apex_wheels.records.settings import branch_name, python_name
from apex_wheels.system.errors import UsageError


@dataclass(frozen=True)
class Selection:
    """What `--python`, `--torch`, `--gfx` and `--project` said. None: the flag was not given. Empty: `all`."""

    pythons: tuple[str, ...] | None = None
    branches: tuple[str, ...] | None = None
    families: tuple[str, ...] | None = None
    projects: tuple[str, ...] | None = None

    @classmethod
    def parse(
        cls, config: Config, python: Sequence[str] = (), torch: Sequence[str] = (), gfx: Sequence[str] = ()
    ) -> "Selection":
        return cls(
            _axis(python, python_name),
            _axis(torch, lambda text: known(branch_name(text), config.torch, "torch branch")),
            _axis(gfx, config.family_name),
        )

    def matches(self, cell: Cell) -> bool:
        """For cells that exist already, in a lock or a work folder. An axis left open takes them all."""
        axes = ((self.pythons, cell.python), (self.branches, cell.torch), (self.families, cell.gfx))
        return all(not wanted or value in wanted for wanted, value in axes)

    def includes(self, cell: Cell, project: Project) -> bool:
        return self.matches(cell) and (not self.projects or project.name in self.projects)

    def cells(self, config: Config) -> list[Cell]:
        """The selected cells, excluded ones too. An axis left open takes the configured matrix."""
        branches = self.branches or config.matrix.torch
        families = self.families or [config.family_name(name) for name in config.matrix.families]
        pythons = self.pythons or config.matrix.pythons
        cells = (Cell(python, torch, gfx) for torch, gfx, python in itertools.product(branches, families, pythons))
        return list(dict.fromkeys(cells))


def exclusion(
    config: Config, cell: Cell, project: str = DEFAULT_PROJECT.name, platform: str = sys.platform
) -> str | None:
    """Why this cell is not built, if it is not."""
    for rule in config.exclude.values():
        axes = ((rule.python, cell.python), (rule.torch, cell.torch), (rule.gfx, cell.gfx), (rule.platform, platform))
        if (
            rule.enabled
            and all(not names or value.lower() in map(str.lower, names) for names, value in axes)
            and (not rule.project or project in map(config.project_name, rule.project))
            and (not rule.index_url or _depends_on(config, cell, rule.index_url))
        ):
            return rule.reason
    return None


def _depends_on(config: Config, cell: Cell, index_url: str) -> bool:
    """Whether the cell's torch can come only from there. The stable indexes count only if they come first."""
    first, *fallbacks = config.indexes_of(cell.torch)
    urls = {first.url, *(index.url for index in fallbacks if index not in config.stable_indexes)}
    return urls == {index_url} and configured_source(config).covers_matrix


def buildable(config: Config, cells: Sequence[Cell], *projects: str) -> list[Cell]:
    """The cells in which one of the projects is built. Nothing to do is an error."""
    builder = torch_builder(projects)  # the others stand on its torch
    names = [builder.name] if builder else projects or [DEFAULT_PROJECT.name]
    wanted = [cell for cell in dict.fromkeys(cells) if not all(exclusion(config, cell, name) for name in names)]
    if wanted:
        return wanted
    reasons = {cell: exclusion(config, cell, names[0]) for cell in cells}
    why = "".join(f"\n  {cell.name}: {reason}" for cell, reason in reasons.items())
    raise UsageError(f"No cell is selected.{why}", "`invoke matrix` lists the cells.")


def split_commas(values: Iterable[str]) -> list[str]:
    return [word.strip() for value in values for word in value.split(",") if word.strip()]


def _axis(values: Sequence[str], proper_name: Callable[[str], str]) -> tuple[str, ...] | None:
    if not values:
        return None
    words = split_commas(values)
    if not words:
        raise UsageError("--python, --torch or --gfx is empty.", "Name a value, or say `all`.")
    try:
        names = tuple(dict.fromkeys(proper_name(word) for word in words if word.lower() != "all"))
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    return () if "all" in map(str.lower, words) else names


def whole_number(text: str, flag: str) -> int:
    """Invoke ends in a traceback on a bad integer, so number flags are strings."""
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise UsageError(f"{flag} takes a whole number, not {text!r}.")
    return int(text)
