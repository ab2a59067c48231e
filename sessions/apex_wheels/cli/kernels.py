"""`build --kernels` and `--keep-assembly`: what is shown of each wheel's GPU code once the build has ended."""

import contextlib
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from apex_wheels.audit.kernel_diff import differing
from apex_wheels.binary.gpu_code import TunedKernel
from apex_wheels.binary.window import Malformed
from apex_wheels.cli.common import print_table, say
from apex_wheels.pipeline.run import CellOutcome
from apex_wheels.plan.job import Job
from apex_wheels.system.findings import listing
from apex_wheels.workbench.built_code import WheelKernels, kernels_in, last_wheel, readable_names, write_assembly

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
class Inspection:
    """Keep one for all the builds of a watch."""

    kernels: bool
    assembly: bool
    json: bool
    _last: dict[str, WheelKernels] = field(default_factory=dict)  # by the job's title

    def before(self, jobs: Sequence[Job]) -> None:
        """A build removes the last one's wheel."""
        for job in jobs:
            if self.kernels and job.title not in self._last and (wheel := last_wheel(job)):
                with contextlib.suppress(zipfile.BadZipFile, Malformed):  # damage to an old wheel stops no build
                    self._last[job.title] = kernels_in(job, wheel)

    def after(self, outcomes: Sequence[CellOutcome]) -> None:
        built = [(each.job, each.result.wheel) for each in outcomes if each.result.wheel]
        with contextlib.redirect_stdout(sys.stderr if self.json else sys.stdout):
            for job, wheel in built if self.kernels else ():
                now = kernels_in(job, wheel)
                _show_changes(job, self._last.get(job.title), now)
                self._last[job.title] = now
            for job, wheel in built if self.assembly else ():
                paths = "".join(f"\n  {path}" for path in write_assembly(job, wheel))
                say(f"\n{job.title}: " + (f"the assembly is in{paths}" if paths else "the wheel has no GPU code."))


def _show_changes(job: Job, last: WheelKernels | None, now: WheelKernels) -> None:
    if advice := job.toolchain.code.figures_advice:
        say(f"\n{job.title}: --kernels cannot read {job.toolchain.vendor}'s kernels. {advice}")
        return
    changes = list(differing(last.by_library if last else {}, now.by_library))
    total = len(list(differing({}, now.by_library)))
    if last is None:
        say(f"\n{job.title}: there is no earlier build to compare with. Kernels: {total}.")
    else:
        kinds = [_kind(old, new) for _, old, new in changes]
        counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("changed", "new", "removed") if kind in kinds)
        same = total - len(kinds) + kinds.count("removed")
        say(f"\n{job.title}: kernels since the last build: {counts or 'none changed'}, {same} the same.")
    shown = [(library, old, new, kernel) for library, old, new in changes if (kernel := new or old)]
    names = readable_names({kernel.name for *_, kernel in shown})
    rows = [
        (
            _kind(old, new),
            *(_beside(old, new, figure) for figure in _FIGURES.values()),
            one.target,
            library,
            names[one.name],
        )
        for library, old, new, one in shown
    ]
    if rows:
        print_table(("", *_FIGURES, "Target", "Library", "Kernel"), rows)
    if unread := now.unread | (last.unread if last else set()):
        say(f"Some kernels of {listing(unread)} are left out, as their code cannot be read.")


def _kind(old: TunedKernel | None, new: TunedKernel | None) -> str:
    return "changed" if old and new else "new" if new else "removed"


def _beside(old: TunedKernel | None, new: TunedKernel | None, figure: Callable[[TunedKernel], int | None]) -> str:
    values = dict.fromkeys(figure(kernel) for kernel in (old, new) if kernel)
    return " -> ".join("?" if value is None else str(value) for value in values)
