"""Runs one of a recipe's `checks`, so that no assertion in it can go unnoticed."""

import ast
import inspect
from typing import Any

from .report import Wrong

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def execute(name: str, code: str, device: str) -> str:
    import torch

    torch.manual_seed(0)
    given = {"torch": torch, "device": device}
    namespace: dict[str, Any] = {"__name__": "__main__", **given}
    tree = ast.parse(code)
    forgotten = _never_called(tree)
    for statement in tree.body:
        if isinstance(statement, ast.Expr) and not _changes_a_tensor(statement.value):
            # Such as torch.allclose(a, b) without its `assert`.
            value = eval(compile(ast.Expression(statement.value), name, "eval"), namespace)
            _demand_success(ast.unparse(statement), value)
        else:
            exec(compile(ast.Module([statement], []), name, "exec"), namespace)
        if statement in forgotten and isinstance(statement, _DEFINITIONS):
            _demand_callable(statement.name, namespace[statement.name], given)
    for definition in forgotten:
        function = namespace[definition.name]
        arguments = {key: given[key] for key in inspect.signature(function).parameters if key in given}
        _demand_success(f"{definition.name}()", function(**arguments))
    return ""


def _changes_a_tensor(expression: ast.expr) -> bool:
    """As `mask.fill_(False)` does, whose result is no verdict."""
    return isinstance(expression, ast.Call) and getattr(expression.func, "attr", "").endswith("_")


def _never_called(tree: ast.Module) -> list[Any]:
    """Tests that were pasted from a file, where pytest would have called them."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unused = [node for node in tree.body if isinstance(node, _DEFINITIONS) and node.name not in used]
    tests = [node for node in unused if node.name.lower().startswith("test") or _can_fail(node)]
    if len({node.name for node in tests}) < len(tests):
        raise Wrong("two of its tests have the same name, so the first would never run")
    return tests


def _can_fail(definition: ast.AST) -> bool:
    return "assert" in ast.unparse(definition) or any(isinstance(node, ast.Raise) for node in ast.walk(definition))


def _demand_callable(name: str, test: Any, given: dict[str, Any]) -> None:
    if inspect.isfunction(test):
        required = {key for key, each in inspect.signature(test).parameters.items() if each.default is each.empty}
        if required <= given.keys():
            return
    raise Wrong(f"nothing calls {name}. Call it in the check, or move it to a file under `test_files`.")


def _demand_success(what: str, value: Any) -> None:
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        raise Wrong(f"{what} gives a {type(value).__name__}, whose code never ran")
    is_truth_value = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
    if is_truth_value and not (value if isinstance(value, bool) else value.all()):
        raise Wrong(f"{what} is False")
