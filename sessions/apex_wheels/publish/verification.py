"""`verify-index`: inspects a channel's indexes and its front page, and repairs them if asked to."""

from collections.abc import Sequence
from dataclasses import dataclass

from apex_wheels.plan.config import Config
from apex_wheels.publish import writing
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.front_page import write_front_page
from apex_wheels.publish.index import select_indexes
from apex_wheels.publish.inspection import IndexProblem, inspect, inspect_front_page
from apex_wheels.publish.repair import repair_index


@dataclass(frozen=True)
class Verification:
    indexes: int
    checked: int  # files whose bytes were hashed
    problems: list[IndexProblem]
    with_repair: bool

    def has_repaired(self, problem: IndexProblem) -> bool:
        return self.with_repair and problem.repairable

    @property
    def left(self) -> list[IndexProblem]:
        return [problem for problem in self.problems if not self.has_repaired(problem)]


def verify_root(
    destination: Destination, config: Config, *, staging_only: bool, gfx: Sequence[str], repair: bool, yes: bool
) -> Verification:
    if repair:
        destination.require_confirmed(yes)
    with destination.open() as store:
        inspections = [inspect(destination, index, config) for index in select_indexes(store, staging_only, gfx)]
        suspects = {text for inspection in inspections for text in inspection.suspects}
        front_problems = inspect_front_page(destination, store, suspects)
        to_repair = [inspection for inspection in inspections if inspection.has_work]
        if repair and (to_repair or front_problems):
            writing.prepare_root(destination, store)
            for inspection in to_repair:
                repair_index(inspection)
            write_front_page(destination, store)
    problems = [problem for inspection in inspections for problem in inspection.problems.values()]
    checked = sum(inspection.checked for inspection in inspections)
    return Verification(len(inspections), checked, problems + front_problems, repair)
