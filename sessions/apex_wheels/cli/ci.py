"""Talking to the engine that runs the night: GitHub Actions, Azure Pipelines or Slurm."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from apex_wheels.pipeline.flags import as_typed
from apex_wheels.system.workspace import PACKAGE

if TYPE_CHECKING:
    from apex_wheels.nightly.slurm import Verb
    from apex_wheels.pipeline.run import CellOutcome
    from apex_wheels.plan.job import Job


def write_github_outputs(values: Mapping[str, str]) -> None:
    """Outside GitHub Actions this does nothing. A value with a line break would set outputs of its own."""
    if path := os.environ.get("GITHUB_OUTPUT", "").strip():
        with Path(path).open("a", encoding="utf-8") as outputs:
            outputs.writelines(f"{key}={' '.join(value.splitlines())}\n" for key, value in values.items())


def hand_over(service: str, values: Mapping[str, object], *, quiet: bool) -> None:
    lines = {key: json.dumps(value, separators=(",", ":")) for key, value in values.items()}
    if service == "github":
        write_github_outputs(lines)
    if quiet:
        return
    for key, line in lines.items():
        prefix = f"##vso[task.setvariable variable={key};isOutput=true]" if service == "azure" else f"{key}="
        print(prefix + line)


def output_versions(outcomes: "Sequence[CellOutcome]") -> None:
    if os.environ.get("GITHUB_OUTPUT"):
        from apex_wheels.nightly.therock import version_outputs

        results = (each.result for each in outcomes if not each.error)
        write_github_outputs(version_outputs(result.manifest for result in results if result.manifest))


def on_slurm(verb: "Verb", planned: "Sequence[Job]", /, **flags: str | bool) -> "list[CellOutcome]":
    """The nodes run this very copy of the tool, installed or not."""
    from apex_wheels.nightly.slurm import run_on_slurm

    start = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); from apex_wheels.cli.program import main; main()"
    return run_on_slurm(verb, planned, [sys.executable, "-P", "-c", start, verb, *as_typed(flags)])
