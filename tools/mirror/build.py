"""Putting a mirror together, and the environment that points the product at it."""

import contextlib
import json
import os
import platform
import shlex
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tools.mirror.cache import MirrorError, locked, write
from tools.mirror.downloads import pip_setting
from tools.mirror.history import ARCHIVE, LIVE
from tools.mirror.index import STABLE, build_indexes, edition_in, link_tree
from tools.mirror.origins import TORCH_BRANCH, build_origins
from tools.mirror.pythons import SUPPORTED, installed_pythons
from tools.mirror.sdk import build_sdk
from tools.mirror.server import Bucket, serve
from tools.mirror.today_tree import build_today_origins
from tools.mirror.toolchain import ROCM_VERSION, build_toolchain
from tools.mirror.torch_wheel import build_torch

DEFAULT_ROOT = Path(__file__).parents[2] / ".mirror"
CONFIG = "apex-wheels.toml"
# The apex of today's kind takes several times as long to compile, so tests and the rehearsal use the one of 2021.
CONFIG_2021 = "apex-wheels-2021.toml"
T = TypeVar("T")


def build_mirror(
    root: Path = DEFAULT_ROOT,
    pythons: Iterable[str] = (),
    report: Callable[[str], object] = lambda line: None,
    more_copies: Sequence[Path] = (),
) -> list[str]:
    """Make the mirror, or add Pythons to it. Returns the Pythons that it now serves.

    `more_copies` are wheels that its indexes list besides.
    """
    root = root.absolute()
    wanted = set(pythons) or set(installed_pythons())
    if unknown := sorted(wanted - set(SUPPORTED)):
        raise MirrorError(
            f"The mirror has no torch for Python {', '.join(unknown)}. Choose from {', '.join(SUPPORTED)}."
        )
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise MirrorError("The mirror's packages are for Linux on x86-64. Run it on Debian 12.")
    started = time.monotonic()

    def step(name: str, work: Callable[[], T]) -> T:
        result = work()
        report(f"{time.monotonic() - started:5.0f} s  {name}")
        return result

    def rocm() -> tuple[Path, Path]:
        toolchain = step("hipcc and clang from Debian", build_toolchain)
        return toolchain, step("rocm packages", lambda: build_sdk(toolchain))

    def origins() -> None:
        build_origins(root)
        build_today_origins(root)

    def torch(python: str) -> Path:
        return step(f"compile-only torch for Python {python}", lambda: build_torch(python))

    with locked(root / "mirror"):
        wanted |= set(mirrored_pythons(root))
        served = [python for python in SUPPORTED if python in wanted]
        report(f"Mirror for Python {', '.join(served)}; a new Python downloads 900 MB")
        with ThreadPoolExecutor(4) as pool:
            rocm_job = pool.submit(rocm)
            origins_job = pool.submit(step, "git origins", origins)
            torches = list(pool.map(torch, served))
        toolchain, sdk = rocm_job.result()
        origins_job.result()
        step("indexes", lambda: build_indexes(root / "index", sdk, torches, served, more_copies))
        _write_tools(root, link_tree(toolchain, root / "rocm"))
        index = (root / "index" / edition_in(root / "index")).as_uri()
        write(root / "env", env_script(root, CONFIG))
        write(root / CONFIG, config_text(root, served, index, today=True))
        write(root / "env-2021", env_script(root, CONFIG_2021))
        write(root / CONFIG_2021, config_text(root, served, index))
    return served


def mirrored_pythons(root: Path) -> list[str]:
    try:
        return list(tomllib.loads((root / CONFIG).read_text("utf-8-sig"))["matrix"]["pythons"])
    except (FileNotFoundError, KeyError, tomllib.TOMLDecodeError):
        return []


def config_text(root: Path, pythons: list[str], index: str, *, today: bool = False) -> str:
    base = root.absolute().as_uri()
    pytorch, apex = "pytorch-today", f'origin = "{base}/git/apex-today.git"\n'
    if not today:
        smoke = Path(__file__).parents[1].joinpath("gpu/apex-2021.toml").read_text()
        pytorch, apex = "pytorch", f'origin = "{base}/git/apex-2021.git"\nseries = ["apex-2021"]\n\n{smoke}'
    return f"""\
# Written by `nox -s mirror`, which overwrites any edit.
[matrix]
torch = ["{TORCH_BRANCH}"]
pythons = {json.dumps(pythons)}

[indexes.per-family]
url = "{index}/v2/{{family}}/"
public = true

[indexes.multi-arch-archive]
url = "{index}/{ARCHIVE}/"
public = true

[indexes.multi-arch]
url = "{index}/{LIVE}/"
public = true

[indexes.stable]
url = "{index}/{STABLE}/"
public = true

[exclude.gfx90a]
index_url = "{index}/v2/{{family}}/"

[torch."{TORCH_BRANCH}"]
rocm = "{ROCM_VERSION}"  # for a torch built from source: the other SDKs are placeholders

[projects.pytorch]
origin = "{base}/git/{pytorch}.git"

[projects.apex]
{apex}"""


def _variables(root: Path, config: str) -> dict[str, str]:
    variables = {"APEX_WHEELS_CONFIG": str(root / config), "GIT_ALLOW_PROTOCOL": "file"}
    # The product follows pip's index by itself; this is for the tests that run uv directly.
    if index := pip_setting("index-url"):
        variables["UV_DEFAULT_INDEX"] = index
    return variables


def environment(root: Path = DEFAULT_ROOT, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`base` as it is after `source <root>/env-2021`."""
    root = root.absolute()
    path = base.get("PATH", os.defpath)
    if not f"{path}:".startswith(f"{root / 'bin'}:"):
        path = f"{root / 'bin'}:{path}"
    return {**base, **_variables(root, CONFIG_2021), "PATH": path}


@contextlib.contextmanager
def over_http(root: Path = DEFAULT_ROOT) -> Iterator[tuple[Bucket, Path]]:
    """Serve the mirror's indexes on loopback. Gives the server, and settings that point at it."""
    edition = edition_in(root / "index")
    # The same port each time if it is free, so that environments and uv's cache serve the next run too.
    first = 20_000 + int(edition, 16) % 10_000
    with serve(root / "index", ports=[*range(first, first + 8), 0]) as bucket, tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, CONFIG)
        settings.write_text(config_text(root, mirrored_pythons(root), f"{bucket.url}/{edition}"), encoding="utf-8")
        yield bucket, settings


def env_script(root: Path, config: str) -> str:
    tools = shlex.quote(str(root / "bin"))
    lines = [f"export {name}={shlex.quote(value)}" for name, value in _variables(root, config).items()]
    lines.append(f'case "$PATH:" in {tools}:*) ;; *) export PATH={tools}:"$PATH" ;; esac')
    return "\n".join([*lines, ""])


def _write_tools(root: Path, rocm: Path) -> None:
    objdump = shlex.quote(str(rocm / "lib/llvm/bin/llvm-objdump"))
    write(root / "bin" / "llvm-objdump", f'#!/bin/sh\nexec {objdump} "$@"\n', executable=True)
    (root / "bin" / "ccache").unlink(missing_ok=True)  # an older mirror's, whose program is gone
