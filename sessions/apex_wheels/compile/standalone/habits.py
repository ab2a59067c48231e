"""The habits of projects that were written for CUDA, or for another machine, put right in each compiler call."""


def adapt(scratch: str, role: str, arguments: list[str]) -> tuple[str, list[str]]:
    return role, arguments
