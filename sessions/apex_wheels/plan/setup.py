"""What every command starts from: its settings and its work folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from apex_wheels.plan.config import Config, Table, load_config
from apex_wheels.plan.matrix import Selection
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import read_lock
from apex_wheels.system.workspace import Workspace, typed_path


@dataclass(frozen=True)
class Setup:
    config: Config
    workspace: Workspace

    @classmethod
    def load(cls, flags: Table | None = None, home: Path | None = None) -> "Setup":
        home = home or Path.cwd()
        return cls(load_config(home, flags), Workspace.locate(home))

    def select(self, python: Sequence[str], torch: Sequence[str], gfx: Sequence[str], project: str) -> Selection:
        """Select among results. A project that was built from an address can be named too, though it has no recipe."""
        from apex_wheels.plan.addresses import find_projects  # slow to import, and most commands never need it

        selection = Selection.parse(self.config, python, torch, gfx)
        if not project or project.strip().lower() == "all":
            return selection
        built = [path.parent.name for path in self.workspace.dist.glob("*/*/manifest.json")]
        lock = self.replayed_lock()
        locked = lock.projects if lock else ()
        named = find_projects(project, self.config, self.workspace, others=[*built, *locked])
        return replace(selection, projects=named.names)

    def replayed_lock(self) -> Lock | None:
        """The lock that `APEX_WHEELS_LOCK` names, if it is set."""
        named = os.environ.get("APEX_WHEELS_LOCK", "").strip()
        return self.config.restore_credentials(read_lock(typed_path(named, self.workspace.home))) if named else None
