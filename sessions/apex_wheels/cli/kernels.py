"""`build --kernels` and `--keep-assembly`: what is shown of each wheel's GPU code once the build has ended."""

import contextlib
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from apex_wheels.binary.gpu_code import TunedKernel
from apex_wheels.binary.window import Malformed
from apex_wheels.cli.common import print_table, say
from apex_wheels.pipeline.run import CellOutcome
from apex_wheels.plan.job import Job
from apex_wheels.system.findings import listing
from apex_wheels.workbench.built_code import (
    KernelChange,
    WheelKernels,
    kernels_in,
    last_wheel,
    readable_names,
    write_assembly,
)

_FIGURES: dict[str, Callable[[TunedKernel], int | None]] = {
    "VGPRs": lambda kernel: kernel.vgprs,
    "AGPRs": lambda kernel: kernel.agprs,
    "SGPRs": lambda kernel: kernel.sgprs,
    "Spills": lambda kernel: kernel.spills,
    "Scratch": lambda kernel: kernel.scratch_bytes,
    "LDS": lambda kernel: kernel.lds_bytes,
    "Occupancy": lambda kernel: kernel.occupancy,
}


@dataclass
class KernelReport:
    """Keep one for all the builds of a watch."""

    kernels: bool
    assembly: bool
    json: bool
    _last: dict[str, WheelKernels] = field(default_factory=dict)  # by the job's title

    def before(self, jobs: Sequence[Job]) -> None:
        """Read the last build's kernels now, because a build removes that wheel."""
        for job in jobs:
            if not self.kernels or job.title in self._last:
                continue
            if wheel := last_wheel(job):
                with contextlib.suppress(zipfile.BadZipFile, Malformed):  # damage to an old wheel stops no build
                    self._last[job.title] = kernels_in(job, wheel)

    def after(self, outcomes: Sequence[CellOutcome]) -> None:
        built = [(each.job, each.result.wheel) for each in outcomes if each.result.wheel]
        with contextlib.redirect_stdout(sys.stderr if self.json else sys.stdout):
            if self.kernels:
                for job, wheel in built:
                    now = kernels_in(job, wheel)
                    _show_changes(job, self._last.get(job.title), now)
                    self._last[job.title] = now
            if self.assembly:
                for job, wheel in built:
                    paths = "".join(f"\n  {path}" for path in write_assembly(job, wheel))
                    say(f"\n{job.title}: " + (f"the assembly is in{paths}" if paths else "the wheel has no GPU code."))


def _show_changes(job: Job, last: WheelKernels | None, now: WheelKernels) -> None:
    if advice := job.toolchain.code.figures_advice:
        say(f"\n{job.title}: --kernels cannot read {job.toolchain.vendor}'s kernels. {advice}")
        return
    earlier = last or WheelKernels()
    changes = now.changes_since(earlier)
    if last is None:
        say(f"\n{job.title}: there is no earlier build to compare with. Kernels: {now.count}.")
    else:
        kinds = Counter(change.kind for change in changes)
        counts = ", ".join(f"{kinds[kind]} {kind}" for kind in ("changed", "new", "removed") if kinds[kind])
        same = now.count - kinds["changed"] - kinds["new"]
        say(f"\n{job.title}: kernels since the last build: {counts or 'none changed'}, {same} the same.")
    if changes:
        names = readable_names({change.kernel.name for change in changes})
        print_table(("", *_FIGURES, "Target", "Library", "Kernel"), [_row(change, names) for change in changes])
    if unread := now.unread | earlier.unread:
        say(f"Some kernels of {listing(unread)} are left out, as their code cannot be read.")


def _row(change: KernelChange, names: Mapping[str, str]) -> list[str]:
    figures = []
    for figure in _FIGURES.values():
        values = dict.fromkeys(figure(kernel) for kernel in (change.old, change.new) if kernel)
        figures.append(" -> ".join("?" if value is None else str(value) for value in values))
    return [change.kind, *figures, change.kernel.target, change.library, names[change.kernel.name]]
