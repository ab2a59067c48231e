"""Run the `main` of a module in this folder: MODULE ARGUMENTS..."""

import importlib
import sys
import types

if __name__ == "__main__":
    # As parts of a package, our modules cannot hide a module of the same name that a project's setup.py imports.
    package = types.ModuleType("apex_wheels_standalone")
    package.__path__ = [sys.path[0]]
    sys.modules[package.__name__] = package
    module = importlib.import_module(f"{package.__name__}.{sys.argv[1]}")
    sys.exit(module.main(*sys.argv[2:]))
