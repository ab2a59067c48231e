"""Compile one JIT op of the apex installed in SITE, as its first use would: SITE OP...

The last line printed is JSON that names the op and its sources.
"""

import importlib
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def cost(builder: Any, package: Path) -> tuple[bool, bool, int]:
    """Lowest for a small op with kernels, outside contrib/, whose ops need libraries that an SDK may lack."""
    sources = [package / name for name in builder.sources()]
    texts = [path.read_bytes() for path in sources]
    headers = {
        path.parent / os.fsdecode(name)
        for path, text in zip(sources, texts, strict=True)
        for name in re.findall(rb'#include "(.+?)"', text)
    }
    size = sum(map(len, texts)) + sum(path.stat().st_size for path in headers if path.is_file())
    return not any(path.suffix in (".cu", ".hip") for path in sources), "contrib" in str(builder.sources()), size


def main(site_name: str, *ops: str) -> None:
    site = Path(site_name)
    sys.path[0] = site_name
    # apex/__init__.py may import packages that only a user's environment has.
    package = sys.modules["apex"] = ModuleType("apex")
    package.__path__ = [str(site / "apex")]
    builders = importlib.import_module("apex.op_builder.all_ops").ALL_OPS
    cheapest_first = sorted((builders[op] for op in ops), key=lambda builder: cost(builder, site / "apex"))
    builder = next((each for each in cheapest_first if each.is_compatible()), None)
    if builder is None:
        print(json.dumps({"op": None, "sources": []}))
        return
    print(f"Compiling {builder.name}", flush=True)
    try:
        builder.load()
    except ImportError as error:  # loading may need the GPU's driver; the library below is what counts
        print(error, file=sys.stderr)
    if not any(Path(os.environ["TORCH_EXTENSIONS_DIR"]).rglob(f"{builder.name}*.so")):
        sys.exit(f"No library was made for {builder.name}.")
    sources = [os.path.relpath(site / "apex" / name, site) for name in builder.sources()]
    print(json.dumps({"op": builder.name, "sources": sources}))


if __name__ == "__main__":
    main(*sys.argv[1:])
