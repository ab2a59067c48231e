"""The quick level: the machine, the installed files, then the checks of the recipe and of the project."""

import importlib
import importlib.metadata
import sys
from functools import partial
from pathlib import Path
from typing import Any

from . import gpu, recipe_checks
from .installed import Installed
from .report import SETUP, Report, Wrong, session


def run(request: dict[str, Any], report: Report) -> None:
    set_up = partial(report.check, SETUP)
    if not set_up("torch is the one the wheel was built with", partial(_torch_is, request["torch"], report)):
        return
    device = _choose_gpu(request, report)
    if device is None or not set_up("torch computes on the GPU", partial(gpu.computes, device)):
        return
    report.device = device
    installed = Installed(Path(request["wheel"]), Path(request["jit_cache"]), request["jit_only"])
    if not set_up("the installed files are the wheel's", installed.matches_wheel):
        return
    for op in request["prebuilt"]:
        if set_up(f"{op} loads", partial(installed.load, op)):
            report.say("op", name=op, state="only loaded")

    spec = request["spec"]
    for module in spec["imports"]:
        set_up(f"{module} imports", partial(_imports, module))
    for name, code in spec["checks"].items():
        if code:  # an empty one turns a packaged check off
            _run_recipe_check(name, code, request["prebuilt"], report)
    if request["project_checks"]:
        from .project import Session

        importlib.import_module(request["project_checks"]).run(Session(request, installed, report))

    set_up("every module came from the wheel", installed.no_strangers)
    if not installed.jit_only:
        set_up("nothing was compiled", installed.nothing_compiled)


def _run_recipe_check(name: str, code: str, ops: list[str], report: Report) -> None:
    """A check that passes has checked each op whose functions it called."""
    called_modules = set()

    def note_call(_frame: object, event: str, function: object) -> None:
        if event == "c_call":
            called_modules.add(getattr(function, "__module__", None))

    def test() -> str:
        sys.setprofile(note_call)
        try:
            return recipe_checks.execute(name, code, report.device)
        finally:
            sys.setprofile(None)

    if report.check("recipe", name, test):
        for op in {str(module).rpartition(".")[2] for module in called_modules}.intersection(ops):
            report.say("op", name=op, state="checked")


def _torch_is(wanted: str | None, report: Report) -> str:
    import torch

    version = str(torch.__version__)
    report.say("torch", version=version)
    # The default index's torch leaves its local version, such as +cu130, out of its metadata.
    if wanted != version and wanted != importlib.metadata.version("torch"):
        raise Wrong(f"this is torch {version}, and the wheel was built with {wanted}")
    return version


def _choose_gpu(request: dict[str, Any], report: Report) -> str | None:
    """The first GPU of the cell's family."""
    import torch

    seen = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        if arch in request["chips"]:
            torch.cuda.set_device(index)
            report.say("gpu", index=index, name=gpu.name, arch=arch)
            return f"cuda:{index}"
        seen.append(arch)
    wanted = f"{request['family']} needs {' or '.join(request['chips'])}"
    report.say("not tested", reason=f"{wanted}, and torch sees {', '.join(seen) or 'no GPU'}.")
    return None


def _imports(module: str) -> str:
    return str(getattr(importlib.import_module(module), "__version__", ""))


if __name__ == "__main__":
    with session() as (request, report):
        run(request, report)
