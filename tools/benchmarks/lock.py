"""What locking the whole default matrix moves, against indexes like AMD's with wheels of their real sizes.

Run `python -m tools.benchmarks.lock`. It exits 1 if the limit is passed.
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apex_wheels.plan.config import load_config
from apex_wheels.system.versions import parse_requirement
from tests.support.world import World, git
from tests.support.world_index import Index
from tools.mirror.history import ARCHIVE, LIVE, TORCH_NEEDS
from tools.mirror.index import general_copies, write_indexes
from tools.mirror.server import Bucket, serve

LIMIT_BYTES = 50 * 10**6
NIGHTS = 120  # for which AMD means to keep a nightly
APEX_NEEDS = "cxxfilt tqdm numpy PyYAML pytest packaging matplotlib pandas py-cpuinfo build ninja wheel"


@contextlib.contextmanager
def amd_world(root: Path, **history: Any) -> Iterator[tuple[World, Bucket]]:
    """The default matrix and the default choice of indexes. The default index has stand-ins for what torch needs."""
    root.mkdir()
    defaults, world = load_config(root), World(root, shared=root)
    write_indexes(root / "amd", **history)
    general = Index(root / "default-index")
    general.add_tools()
    for line in (*TORCH_NEEDS, "setuptools"):
        general.add(parse_requirement(line).name, "80")
    for branch in defaults.matrix.torch:
        world.pin(git(world.apex, "rev-parse", "HEAD"), branch)
    with serve(root / "amd") as bucket:
        world.configure("matrix", **defaults.matrix.model_dump())
        for name, path in {"per-family": "v2/{family}", "multi-arch-archive": ARCHIVE, "multi-arch": LIVE}.items():
            world.configure(f"indexes.{name}", url=f"{bucket.url}/{path}/")
        world.configure("exclude.gfx90a", index_url=f"{bucket.url}/v2/{{family}}/")
        yield world, bucket


def use_the_real_default_index(world: World) -> None:
    """With the default build tools, and the requirements of today's ROCm/apex."""
    defaults = load_config(world.root)
    del world.env["UV_DEFAULT_INDEX"]
    world.configure("environment", tools=defaults.environment.tools)
    world.configure("projects.apex", requires=defaults.projects["apex"].requires)
    pushed = world.push({"requirements.txt": APEX_NEEDS.replace(" ", "\n")})
    for branch in defaults.matrix.torch:
        world.pin(pushed, branch)


def measure(world: World, bucket: Bucket, title: str, *flags: str) -> int:
    bucket.sent.clear()
    bucket.requests, started = 0, time.perf_counter()
    answer = world.json("lock", *flags)
    if answer["broken"]:
        sys.exit(f"{len(answer['broken'])} cells could not be locked: {next(iter(answer['broken'].values()))}")
    pages = sum(size for path, size in bucket.sent.items() if path.endswith("/"))
    figures = (pages, bucket.sent.total() - pages, Path(answer["path"]).stat().st_size)
    sizes = " | ".join(f"{size / 1e6:,.1f} MB" for size in figures)
    print(f"| {title} | {len(answer['cells'])} | {bucket.requests} | {sizes} | {time.perf_counter() - started:.0f} s |")
    return bucket.sent.total()


def main() -> int:
    history = {"copies": general_copies(), "nights": NIGHTS, "real_sizes": True}
    with tempfile.TemporaryDirectory() as name, amd_world(Path(name, "world"), **history) as (world, bucket):
        world.env |= {"APEX_WHEELS_CACHE": f"{name}/cache", "GIT_ALLOW_PROTOCOL": "file"}
        use_the_real_default_index(world)
        print("| Server | Cells | Requests | Pages | From files | The lock | Time |\n|---|---|---|---|---|---|---|")
        moved = measure(world, bucket, "With ranges")
        kept = sum(path.stat().st_size for path in Path(world.env["UV_CACHE_DIR"]).rglob("*") if path.is_file())
        one_cell = ("--python", "3.12", "--torch", "2.9", "--gfx", "gfx94X-dcgpu")
        measure(world, bucket, "With ranges", *one_cell)
        bucket.ranges = False
        measure(world, bucket, "Without ranges", *one_cell)
    print(f"\nuv kept {kept / 1e6:.0f} MB of the default index's pages and metadata.")
    print(f"Limit: {LIMIT_BYTES / 1e6:.0f} MB from the torch indexes. {'Met' if moved < LIMIT_BYTES else 'Missed'}.")
    return 0 if moved < LIMIT_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
