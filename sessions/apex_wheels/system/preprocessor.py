"""The syntax of the C preprocessor's conditionals."""

import re

DIRECTIVE = re.compile(r"\s*#\s*(ifdef|ifndef|if|elif|else|endif)\b(.*)")


def with_python_logic(condition: str) -> str:
    """The condition with `and`, `or` and `not` in place of C's operators."""
    joined = condition.replace("&&", " and ").replace("||", " or ")
    return re.sub(r"!(?!=)", " not ", joined).strip()
