"""Import a wheel's modules as a user would, and write down the first that fails: REQUEST_JSON ANSWER_JSON."""

import gc
import importlib
import json
import os
import site
import sys
import traceback
from pathlib import Path
from typing import Any


def describe(error: BaseException) -> dict[str, Any]:
    """A package may catch the real error and raise its own, so the first of the chain counts."""
    first = error
    while earlier := first.__cause__ or (None if first.__suppress_context__ else first.__context__):
        first = earlier
    return {
        "error": f"{type(error).__name__}: {error}",
        "first_error": f"{type(first).__name__}: {first}",
        "missing_module": first.name if isinstance(first, ModuleNotFoundError) else None,
        "is_import_error": isinstance(first, ImportError),
        "frames": [[frame.filename, frame.lineno, frame.line] for frame in traceback.extract_tb(first.__traceback__)],
        "had_torch": "torch" in sys.modules,
    }


def main(request_path: str, answer_path: str) -> None:
    request = json.loads(Path(request_path).read_bytes())
    for folder in request["folders"]:
        site.addsitedir(folder)

    def answer(**facts: object) -> None:
        Path(answer_path).write_text(json.dumps(facts), encoding="utf-8")

    def imports(module: str) -> bool:
        answer(module=module)  # in case the process dies
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer(module=module, **describe(error))
            return False
        return True

    torch = ["torch"] if request["after_torch"] else []
    if not all(map(imports, [*request["first"], *torch, *request["after_torch"]])):
        return
    if request["one_of"] and not any(map(imports, request["one_of"])):
        return
    answer(finished=True, flushes_subnormals=sys.float_info.min / 2 == 0)


if __name__ == "__main__":
    gc.set_threshold(200_000)  # Importing torch makes many objects that all stay in use.
    main(*sys.argv[1:])
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes half a second
