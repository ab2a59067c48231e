"""Which cell is meant when the user names none."""

import os

from apex_wheels.plan.config import Config
from apex_wheels.plan.matrix import Selection, exclusion
from apex_wheels.plan.torch_sources import configured_source
from apex_wheels.system.versions import RUNNING_PYTHON, major_minor
from apex_wheels.toolchains import TOOLCHAINS


def for_this_machine(config: Config, selection: Selection, builds_torch: bool = False) -> Selection:
    """Fill the open axes: the running Python, the newest torch release or the installed one, this machine's GPU."""
    pythons, branches, families = selection.pythons, selection.branches, selection.families
    if pythons is None:
        pythons = (RUNNING_PYTHON,) if RUNNING_PYTHON in config.matrix.pythons else config.matrix.pythons[-1:]
    if families is None:
        families = (machine_family(config),)
    if branches is None and not builds_torch:
        branch = configured_source(config).default_branch(config, (pythons or config.matrix.pythons)[0])
        branches = (branch,) if branch else None
    if branches is None:
        cells = [cell for cell in Selection(pythons, None, families).cells(config) if not exclusion(config, cell)]
        newest_last = sorted({cell.torch for cell in cells} or config.matrix.torch, key=major_minor)
        branches = tuple(newest_last[-1:])
    return Selection(pythons, branches, families)


def machine_family(config: Config) -> str:
    if named := os.environ.get("APEX_WHEELS_GFX", "").strip():
        return config.family_name(named)
    # Other vendors' families are built only when they are named.
    found = (config.covering_family([chip]) for each in TOOLCHAINS if each.is_default for chip in each.working_chips())
    return next(filter(None, found), None) or config.family_name(config.matrix.default_family)
