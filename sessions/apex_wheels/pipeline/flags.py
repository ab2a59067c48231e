"""The groups of flags that several commands share, as they were typed."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import Selection
from apex_wheels.plan.setup import Setup


@dataclass(frozen=True)
class CellFlags:
    """The flags that select cells."""

    python: tuple[str, ...] = ()
    torch: tuple[str, ...] = ()
    gfx: tuple[str, ...] = ()

    def parse(self, config: Config) -> Selection:
        return Selection.parse(config, self.python, self.torch, self.gfx)

    def parse_for_results(self, setup: Setup, project: str) -> Selection:
        """Select among the results in the work folder, which may be of projects that have no recipe."""
        return setup.select(self.python, self.torch, self.gfx, project)


@dataclass(frozen=True)
class Flags:
    """The flags that say what to build, as typed."""

    project: str = ""
    repo_hashtag: str = ""
    gitrepo_origin: str = ""
    torch_dir: str = ""
    require_related_commit: bool = False
    source_dir: str = ""
    installed: bool = False
    ops: tuple[str, ...] = ()
    skip_ops: tuple[str, ...] = ()
    jobs: str = ""

    @property
    def chooses_source(self) -> bool:
        """Whether a flag chooses what a lock would fix: a source, or the ops."""
        return replace(self, project="", jobs="", installed=False) != Flags()

    def __str__(self) -> str:
        return shlex.join(word for flag in as_typed(asdict(self)) for word in flag.split("=", 1))


def as_typed(values: Mapping[str, str | bool | tuple[str, ...]]) -> list[str]:
    """Return `--name` or `--name=value` for each flag that is set."""
    words = []
    for name, value in values.items():
        if not value:
            continue
        flag = "--" + name.replace("_", "-")
        text = ",".join(value) if isinstance(value, tuple) else value
        words.append(flag if value is True else f"{flag}={text}")
    return words
