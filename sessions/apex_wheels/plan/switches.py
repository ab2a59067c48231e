"""Advice for a project whose setup.py builds its kernels only when a variable says so."""

from pathlib import Path

from apex_wheels.plan.setup_script import SetupScript
from apex_wheels.records.recipe import Recipe


def switch_advice(project: str, recipe: Recipe, tree: Path) -> str:
    """Names the usual switches that the project reads and its recipe does not set. It is empty if there is none."""
    path = recipe.folder_in(tree) / "setup.py"
    script = SetupScript(path.read_bytes() if path.is_file() else b"")
    lines = [f'env.{name} = "{value}"' for name, value in script.switches.items() if recipe.env.get(name) != value]
    return f"Its setup.py has a switch: set {' and '.join(lines)} under [projects.{project}]. " if lines else ""
