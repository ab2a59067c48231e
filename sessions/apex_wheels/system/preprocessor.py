"""The C preprocessor's conditionals, of which only some macros are known."""

import ast
import operator
import re
from collections.abc import Mapping
from typing import Any

DIRECTIVE = re.compile(r"\s*#\s*(ifdef|ifndef|if|elif|else|endif)\b(.*)")
Truth = bool | None  # None: it depends on a macro that is not known
Macros = Mapping[str, int | bool]  # a macro's number, or else only whether it is defined

_DEFINED = re.compile(r"\bdefined\b\s*(?:\(\s*(\w+)\s*\)|(\w+))")
_COMPARISONS: dict[type, Any] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def condition_of(word: str, rest: str) -> str:
    """The directive as the condition of an `#if`."""
    return {"ifdef": f"defined {rest}", "ifndef": f"!defined {rest}", "else": "1"}.get(word, rest)


def holds(condition: str, macros: Macros) -> Truth:
    def answer(question: re.Match[str]) -> str:
        name = question[1] or question[2]
        return str(int(macros[name] is not False)) if name in macros else "unknown"

    python = _DEFINED.sub(answer, condition).replace("&&", " and ").replace("||", " or ")
    python = re.sub(r"!(?!=)", "~", python)  # Unlike `not`, it binds as tightly as C's `!`.
    try:
        return _truth(ast.parse(python.strip(), mode="eval").body, macros)
    except (SyntaxError, ValueError):
        return None


def _truth(node: ast.expr, macros: Macros) -> Truth:
    value = _value(node, macros)
    return None if value is None else bool(value)


def _value(node: ast.expr, macros: Macros) -> int | bool | None:
    """`True` is for a macro that is defined as some number which is not known."""
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return macros.get(name)
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            truth = _truth(operand, macros)
            return None if truth is None else int(not truth)
        case ast.BoolOp(op=connective, values=values):
            decisive = isinstance(connective, ast.Or)
            truths = [_truth(value, macros) for value in values]
            if decisive in truths:
                return int(decisive)
            return None if None in truths else int(not decisive)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _COMPARISONS:
            sides = _value(left, macros), _value(right, macros)
            if not any(side is None or side is True for side in sides):
                return int(_COMPARISONS[type(comparison)](*sides))
    return None
