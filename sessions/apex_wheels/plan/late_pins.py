"""Locking what only a built wheel turns out to require, such as a package that one Python alone needs."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from apex_wheels.plan.general_packages import COPIED_BY_AMD, EXCLUDED, PINS, REQUIREMENTS, pin_all
from apex_wheels.plan.job import Job
from apex_wheels.plan.packages import TorchIndex, applying, only_from_torch_index, requirements_in
from apex_wheels.plan.torch_sources.installing import pins_for, with_new_pins
from apex_wheels.records.lock import Lock
from apex_wheels.system.archives import metadata_of_wheel
from apex_wheels.system.errors import UpstreamError
from apex_wheels.system.uv import UvPip
from apex_wheels.system.versions import requirement_name

logger = logging.getLogger(__name__)


def lock_for_wheel(job: Job, wheel: Path) -> Lock:
    """The lock for the wheel's manifest, from which its tests and its replays install. No existing pin moves."""
    lock, python = job.recorded_lock, job.cell.python
    ((key, packages),) = lock.packages.items()
    pins = pins_for(packages, python)
    ours = [canonicalize_name(recipe.distribution) for recipe in lock.recipes.values()]
    required = requirements_in(metadata_of_wheel(wheel), str(wheel))
    lines = applying(required, python, but=[*pins, *ours, "torch"])
    if not (lines and job.torch.installs_pins):
        return lock
    logger.info("%s: locking %s, which the wheel requires", job.title, ", ".join(lines))
    patience = job.config.environment.patience_seconds
    index = job.config.with_credentials(packages.index) if packages.index else None
    names = {requirement_name(line) for line in lines} - COPIED_BY_AMD
    # A name that the torch index knows may be a private package, for which no stranger's may stand in.
    is_private = index and any(map(TorchIndex(index, patience).files, sorted(names)))
    from_amd = [name for name in (*pins, *names) if index and only_from_torch_index(name)]
    held = [str(pin) for name, (pin, _) in pins.items() if name not in from_amd]
    uv = UvPip({REQUIREMENTS: lines, PINS: held, EXCLUDED: [*from_amd, *ours, "torch"]}, patience)
    found = None
    if not is_private:
        with contextlib.suppress(UpstreamError):
            found = pin_all(uv, python)
    found = found or pin_all(replace(uv, index=index), python)
    return lock.changed(packages={key: with_new_pins(packages, found, python)})
