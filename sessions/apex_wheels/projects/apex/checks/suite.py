"""The modules of checks that a wheel goes through. Each has a function `run(session)`."""

import importlib
from typing import Any

MODULES = (
    "optimizer_tables",
    "lists",
    "norms",
    "norm_modules",
    "softmax",
    "weight_gradient",
    "rotary",
    "contrib_adam",
    "layers",
    "training",
    "speed",
    "side_effects",
)


def run(session: Any) -> None:
    if session.check("setup", "apex imports", lambda: str(importlib.import_module("apex").__name__)):
        for name in MODULES:
            importlib.import_module(f".{name}", __package__).run(session)
