"""ROCm/pytorch's `related_commits`: os|pytorch|project|branch|commit|origin."""

import re
from dataclasses import dataclass

from apex_wheels.system.errors import StageFailed
from apex_wheels.system.git import is_commit_id

PIN_FILE = "related_commits"
_HINT = "Have the file corrected, or choose a commit yourself with --repo-hashtag."


@dataclass(frozen=True)
class Pin:
    branch: str
    commit: str
    origin: str


def find_pin(content: bytes | None, project: str, where: str) -> Pin:
    """The one commit that the file names for a project. `where` says whose file it is."""
    title = f"{PIN_FILE} of {where}"
    if content is None:
        raise StageFailed(f"{where} has no {PIN_FILE} file, so it pins no {project} commit.", _HINT)
    pins = {number: _pin(fields, f"{title}, line {number}") for number, fields in _rows(content, project, title)}
    if not pins:
        raise StageFailed(f"{title} has no row for {project}.", _HINT)
    if len({(pin.commit, _repository(pin.origin)) for pin in pins.values()}) > 1:
        rows = "".join(f"\n  line {number}: {pin.commit} from {pin.origin}" for number, pin in pins.items())
        raise StageFailed(f"{title} contradicts itself on {project}:{rows}", _HINT)
    return next(iter(pins.values()))


def _rows(content: bytes, project: str, title: str) -> list[tuple[int, list[str]]]:
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise StageFailed(f"{title} is not UTF-8 text.", "Save it as UTF-8.") from None
    rows = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith(("<<<<<<<", ">>>>>>>")):
            raise StageFailed(f"{title}, line {number}, is a merge conflict marker.", _HINT)
        fields = [field.strip() for field in re.split(r"\s#", line)[0].strip().strip("|").split("|")]
        # Another project's broken row is not this project's problem.
        if not line.startswith("#") and project.lower() in map(str.lower, fields[:3]):
            rows.append((number, fields))
    return rows


def _pin(fields: list[str], title: str) -> Pin:
    if len(fields) != 6 or not fields[5]:
        raise StageFailed(f"{title}, is not os|pytorch|project|branch|commit|origin.", _HINT)
    branch, commit, origin = fields[3:]
    if not is_commit_id(commit) or not commit.strip("0"):
        raise StageFailed(f"{title}, has {commit[:60]!r} in place of a full commit id.", _HINT)
    return Pin(branch, commit.lower(), origin)


def _repository(origin: str) -> str:
    return origin.lower().rstrip("/").removesuffix(".git").replace("/rocmsoftwareplatform/", "/rocm/")
