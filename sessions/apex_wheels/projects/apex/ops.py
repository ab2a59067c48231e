"""What an apex wheel says of its own ops. Its files are parsed, never run."""

import ast
import posixpath
import warnings
from collections.abc import Iterator, Sequence

from apex_wheels.projects.base import JitOp, WheelContents, WheelOps
from apex_wheels.system.findings import Findings, listing

_PACKAGE = "apex"  # builders name their sources relative to it
_BUILDERS = f"{_PACKAGE}/op_builder"
INFO_FILE = f"{_PACKAGE}/git_version_info_installed.py"
_MAX_VALUE_LENGTH = 4096

_Value = str | list[str]


class _NotConstant(Exception):
    """Only running the builder would tell."""


def check_ops(wheel: WheelContents, declared: WheelOps | None, findings: Findings) -> WheelOps:
    problems, modules = findings.problems, wheel.modules
    installed = _read_installed_ops(wheel, problems)
    for name, built in installed.items():
        if built and f"apex.{name}" not in modules:
            problems.append(f"installed_ops calls {name} prebuilt, but the wheel has no apex/{name}.*so.")
        elif not built and f"apex.{name}" in modules:
            problems.append(f"installed_ops leaves {name} to JIT, so {modules[f'apex.{name}']} is never loaded.")
    if declared:
        prebuilt, jit = declared.prebuilt, declared.jit
        if declared.style == "jit":
            problems += _compare_with_declared(installed, declared)
    elif installed:
        prebuilt = tuple(name for name, built in installed.items() if built)
        jit = tuple(name for name, built in installed.items() if not built)
    else:
        prebuilt, jit = tuple(sorted(modules)), ()
    if not prebuilt and not jit:
        problems.append("This apex wheel has no compiled op, and none that it could compile on first use.")
    if jit and not installed:
        findings.not_checked.append(f"The sources of the JIT ops: the wheel has no {INFO_FILE}.")
    jit_sources = tuple(_jit_ops(wheel, jit, findings)) if installed else ()
    return WheelOps(prebuilt, jit, jit_sources)


def _read_installed_ops(wheel: WheelContents, problems: list[str]) -> dict[str, bool]:
    installed = installed_ops(_parse(wheel, INFO_FILE)) if INFO_FILE in wheel.sizes else {}
    if installed is None:
        problems.append(f"{INFO_FILE} has no readable installed_ops.")
    return installed or {}


def installed_ops(info: ast.Module) -> dict[str, bool] | None:
    """Whether each op is prebuilt."""
    for statement in info.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="installed_ops")], value=ast.Dict(keys=keys, values=values)):
                pairs = [
                    (key.value, value.value)
                    for key, value in zip(keys, values, strict=True)
                    if isinstance(key, ast.Constant) and isinstance(value, ast.Constant)
                ]
                if len(pairs) == len(keys):
                    return {str(name): bool(built) for name, built in pairs}
    return None


def _compare_with_declared(installed: dict[str, bool], ops: WheelOps) -> list[str]:
    built = {name for name, flag in installed.items() if flag}
    declared = {name.removeprefix("apex.") for name in ops.prebuilt}
    faults = {
        "does not call these prebuilt": declared - built,
        "calls these prebuilt, though they were not asked for": built - declared,
        "does not know these JIT ops": set(ops.jit) - installed.keys(),
    }
    return [f"installed_ops in {INFO_FILE} {fault}: {listing(names)}." for fault, names in faults.items() if names]


def _parse(wheel: WheelContents, name: str) -> ast.Module:
    """The file's syntax tree, which is empty if it has none."""
    wheel.budget.check_parsable(wheel.sizes[name], name)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(wheel.text(name))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _jit_ops(wheel: WheelContents, ops: Sequence[str], findings: Findings) -> Iterator[JitOp]:
    builders = _builders(wheel)
    for op in ops:
        if op not in builders:
            findings.problems.append(f"The JIT op {op} has no builder in {_BUILDERS}/.")
            continue
        sources = _returned_paths(builders[op], "sources")
        if sources is None:
            findings.not_checked.append(f"The sources of the JIT op {op}: its builder works them out as it runs.")
        else:
            yield JitOp(op, sources, _returned_paths(builders[op], "include_paths") or [])


def _builders(wheel: WheelContents) -> dict[str, ast.ClassDef]:
    names = [name for name in wheel.sizes if posixpath.dirname(name) == _BUILDERS and name.endswith(".py")]
    wheel.budget.check_parsable(sum(wheel.sizes[name] for name in names), f"{_BUILDERS}/")
    classes = (node for name in names for node in _parse(wheel, name).body if isinstance(node, ast.ClassDef))
    found = {}
    for builder in classes:
        for statement in builder.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="NAME")], value=ast.Constant(value=str(op))):
                    found[op] = builder
    return found


def _returned_paths(builder: ast.ClassDef, method: str) -> list[str] | None:
    """What a method returns, if it only assigns and returns plain strings and lists."""
    bodies = [node.body for node in builder.body if isinstance(node, ast.FunctionDef) and node.name == method]
    if not bodies:
        return None
    names: dict[str, _Value] = {}
    try:
        for statement in bodies[-1]:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = _evaluate(value, names)
                case ast.Return(value=ast.expr() as value):
                    paths = _evaluate(value, names)
                    if not isinstance(paths, list):
                        break
                    return [posixpath.normpath(posixpath.join(_PACKAGE, path)) for path in paths]
                case _:
                    break
    except (_NotConstant, RecursionError):
        pass
    return None


def _evaluate(node: ast.expr, names: dict[str, _Value]) -> _Value:
    def texts(nodes: Sequence[ast.expr]) -> list[str]:
        values = [_evaluate(item, names) for item in nodes]
        strings = [value for value in values if isinstance(value, str)]
        if len(strings) < len(values) or sum(map(len, strings)) > 16 * _MAX_VALUE_LENGTH:
            raise _NotConstant
        return strings

    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return texts(items)
        case ast.JoinedStr(values=parts):
            return "".join(texts(parts))
        case ast.FormattedValue(value=value, conversion=-1, format_spec=None):
            return _evaluate(value, names)
        case ast.Call(func=function, args=[_, *_] as parts) if ast.unparse(function) == "os.path.join":
            return posixpath.join(*texts(parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            one, other = _evaluate(left, names), _evaluate(right, names)
            if type(one) is type(other) and len(one) + len(other) <= _MAX_VALUE_LENGTH:
                return one + other  # type: ignore[operator]
    raise _NotConstant
