"""The top-level name of an op that compiles on first use. Clients probe for an op by importing that."""

import ast
import linecache
import os
import shutil
import sysconfig
import traceback
from importlib.util import find_spec
from pathlib import Path

from . import built, load_in_place, sdk


def load_shim(op: str) -> None:
    if not (has_build_tools() and sdk.is_at_hand(built()["platform_version"])) and not _would_break_apex():
        raise cannot_compile(op)
    load_in_place(op, f"{op}.py")


def cannot_compile(op: str) -> ImportError:
    return ImportError(f"This apex wheel compiles {op} on first use, which needs {built()['jit_needs']}.", name=op)


def search_path() -> str:
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])  # an environment may not be activated


def has_build_tools() -> bool:
    compiler = (os.environ.get("CXX", "").split() or ["c++"])[0]
    has_programs = all(shutil.which(name, path=search_path()) for name in (compiler, "ninja"))
    return has_programs and Path(sysconfig.get_path("include"), "Python.h").is_file() and bool(find_spec("setuptools"))


def _would_break_apex() -> bool:
    """Whether `import apex` is under way, and none of apex's own statements on the way here is inside a `try`."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == "apex":
            nodes = ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename))))
            tried = (statement for node in nodes if isinstance(node, ast.Try) for statement in node.body)
            if any(statement.lineno <= line <= (statement.end_lineno or 0) for statement in tried):
                return False
            if module == "apex":
                return True
    return False
