"""What a setup.py says when it is read and not run. Running it needs torch and a compiler."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator

# Without these, a project builds no kernel where it sees no GPU, or downloads a wheel instead of compiling.
_SWITCH = re.compile(r"(\w+_)?FORCE_(CUDA|ROCM|HIP|BUILD)")
_TARGET_VARIABLES = ("GPU_ARCHS",)  # unset, the project asks this machine's GPU
_YES = ("1", "true", "on", "yes", "y")


class SetupScript:
    def __init__(self, source: bytes) -> None:
        self._module = ast.Module([], [])
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            self._module = ast.parse(source)
        self._nodes = list(ast.walk(self._module))

    def argument(self, name: str, *, may_guess: bool = False) -> object:
        """What `setup()` is given under that name. None if only running the script would tell.

        A guess takes `a if condition else b` for `a`, which is the usual case.
        """
        for keyword in self._keywords:
            if keyword.arg == name:
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    return self._value(keyword.value, may_guess)
        return None

    def computes(self, name: str) -> bool:
        """Whether `setup()` may be given something under that name which `argument` cannot tell."""
        given = {keyword.arg for keyword in self._keywords}
        is_in_a_dictionary = None in given and name in self.strings | {getattr(node, "arg", "") for node in self._nodes}
        return (name in given or is_in_a_dictionary) and self.argument(name) is None

    @property
    def _keywords(self) -> list[ast.keyword]:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        setups = (call for call in calls if ast.unparse(call.func) in ("setup", "setuptools.setup"))
        return [keyword for call in setups for keyword in call.keywords]

    @property
    def strings(self) -> set[str]:
        return set(_strings(self._module))

    @property
    def imports(self) -> set[str]:
        """The top-level modules that it imports whatever happens."""
        names = []
        for node in self._module.body:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.append(node.module)
        return {name.partition(".")[0] for name in names}

    @property
    def switches(self) -> dict[str, str]:
        """The usual variables that it mentions, each with the value that it takes for yes."""
        mentioned = sorted(self.strings)
        found = {name: self._yes_for(name) for name in mentioned if _SWITCH.fullmatch(name)}
        return found | {name: "{targets}" for name in mentioned if name in _TARGET_VARIABLES}

    def _yes_for(self, variable: str) -> str:
        for node in self._nodes:
            if isinstance(node, ast.Compare) and variable in _strings(node.left):
                for text in _strings(node.comparators[0]):
                    if text.lower() in _YES:
                        return text
        return "1"

    def _value(self, node: ast.expr, may_guess: bool) -> object:
        if may_guess and isinstance(node, ast.IfExp):
            return self._value(node.body, may_guess)
        if isinstance(node, ast.Name):
            return self._value(self._only_value_of(node.id), may_guess)
        return ast.literal_eval(node)

    def _only_value_of(self, variable: str) -> ast.expr:
        """What a variable is assigned. Like `literal_eval`, it raises ValueError if only running would tell."""
        stores = [node.id for node in self._nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        if stores.count(variable) == 1:
            for node in self._nodes:
                match node:
                    case ast.Assign(targets=[ast.Name(id=name)]) if name == variable:
                        return node.value
        raise ValueError(variable)


def _strings(node: ast.AST) -> Iterator[str]:
    return (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))
