"""Two projects that cannot be installed together, because no version of a package suits both."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from apex_wheels.system.versions import parse_requirement


class Clash(NamedTuple):
    one: str
    its_requirement: Requirement
    other: str
    other_requirement: Requirement

    def __str__(self) -> str:
        return f"{self.one} requires {self.its_requirement}, and {self.other} requires {self.other_requirement}"


def find_clash(requirements: Mapping[str, Iterable[str]]) -> Clash | None:
    """`requirements` are lines without markers, by project."""
    earlier: dict[str, list[tuple[str, Requirement]]] = defaultdict(list)
    for project, lines in requirements.items():
        for requirement in (each for each in map(parse_requirement, lines) if each.specifier):
            rivals = earlier[canonicalize_name(requirement.name)]
            for rival, theirs in rivals:
                if rival != project and (theirs.specifier & requirement.specifier).is_unsatisfiable():
                    return Clash(rival, theirs, project, requirement)
            rivals.append((project, requirement))
    return None
