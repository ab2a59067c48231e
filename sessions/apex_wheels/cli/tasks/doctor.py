"""`invoke doctor`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from apex_wheels.cli.common import command, print_json, print_table, readable_size, say
from apex_wheels.pipeline.flags import CellFlags, Flags
from apex_wheels.system.errors import UsageError

if TYPE_CHECKING:
    from apex_wheels.consumer.diagnosis import Checkup
    from apex_wheels.nightly.upstream import Availability


@command(
    need="What must work: build, test or publish. By default all three are shown, and only build must work",
    interpreter="Examine torch and apex, or the --project, in this Python instead of this machine",
    upstream="Instead of examining this machine, ask the origins and indexes what each cell would get",
    channel="The channel to check for publishing, or to take the install line from",
    to="That channel's root, a folder or s3://bucket/prefix, instead of the configured one",
)
def doctor(
    cell_flags: CellFlags,
    project: str = "",
    installed: bool = False,
    need: Sequence[str] = (),
    interpreter: str = "",
    upstream: bool = False,
    channel: str = "",
    to: str | None = None,
    json: bool = False,
) -> None:
    """Say what this machine lacks to build, test or publish, or what is wrong with an installed wheel."""
    flags = Flags(project=project, installed=installed)
    if upstream:
        from apex_wheels.nightly.upstream import ask_upstreams, require_available

        if need or interpreter or channel or to:
            raise UsageError("--upstream takes only --python, --torch, --gfx, --project and --installed.")
        found = ask_upstreams(cell_flags, flags)
        _show_upstreams(found, json)
        require_available(found)
        return
    if interpreter:
        from apex_wheels.consumer.advice import examine_interpreter

        if cell_flags.python or cell_flags.torch or installed or need:
            raise UsageError("--interpreter takes only --project, --gfx, --channel and --to.")
        checkup = examine_interpreter(interpreter, project, cell_flags.gfx, channel, to)
    else:
        from apex_wheels.consumer.doctor import examine_machine

        checkup = examine_machine(cell_flags, flags, need, channel, to)
    _show_checkup(checkup, json)
    checkup.require_ok()


def _show_checkup(checkup: "Checkup", json: bool) -> None:
    advice = checkup.advice
    if json:
        checks = [asdict(check) for check in checkup.checks]
        print_json({"ok": not checkup.failed, "checks": checks, "install": asdict(advice) if advice else None})
        return
    for check in checkup.checks:
        say(f"{check.mark} {check.area}: {check.subject}: {check.detail}")
        if check.fix:
            say(f"      Fix: {check.fix}")
    if advice:
        say("\nTo get a wheel that fits:")
        say("\n".join(filter(None, [advice.command, advice.uv, advice.note])))


def _show_upstreams(found: Sequence["Availability"], json: bool) -> None:
    if json:
        print_json({"cells": [asdict(each) for each in found]})
        return
    print_table(("Cell", "Project", "Commit", "Style", "torch", "ROCm", "Download", "Index"), map(_row, found))
    cells_by_remark = defaultdict(list)
    for each in found:
        if remark := "\n".join(filter(None, (each.note, each.problem, each.hint))):
            cells_by_remark[remark].append(each.cell)
    for remark, cells in cells_by_remark.items():
        say(f"\n{', '.join(dict.fromkeys(cells))}:\n{remark}")


def _row(found: "Availability") -> list[str]:
    commit = (found.commit or "")[:12]
    size = readable_size(found.download_bytes) if found.download_bytes else ""
    values = (found.cell, found.project, commit, found.style, found.torch or "LACKS", found.rocm, size, found.index)
    return [value or "" for value in values]
