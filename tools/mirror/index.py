"""AMD's indexes as static pages: the packages that compile, among placeholders and copies of general packages."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from tools.mirror import history
from tools.mirror.cache import link, once, recipe, sha256_of
from tools.mirror.dists import dists_in
from tools.mirror.downloads import download
from tools.mirror.history import ARCHIVE, CHIPS, LAYOUTS, LIVE, History
from tools.mirror.sdk import MULTI_ARCH
from tools.mirror.torch_wheel import SHA256

# A few versions only, and numpy for one Python.
COPIES = {
    "numpy-2.2.6-cp313-cp313-manylinux_2_17_x86_64.manylinux2014_x86_64.whl": (
        "1bc23a79bfabc5d056d106f9befb8d50c31ced2fbc70eedb8155aec74a45798f"
    ),
    "setuptools-81.0.0-py3-none-any.whl": "fdd925d5c5d9f62e4b74b30d6dd7828ce236fd6ed998a08d81de62ce5a6310d6",
    "mpmath-1.3.0-py3-none-any.whl": "a0b2b9fe80bbcd81a6647ff13108738cfb482d481d826cc0e02f5b35e5c88d2c",
    "networkx-3.4.2-py3-none-any.whl": "df5d4365b724cf81b8c6a7312509d0c22386097011ad1abe274afd5e9d3bbc5f",
}
ONE_UPLOAD_BYTES = 8 * 2**20  # a larger file goes up in parts, and S3 then keeps no checksum of the whole
STABLE = "stable/whl-next"


class Releases(History):
    """The placeholders of the stable index. Each is a whole set, and no night is in its name."""

    def stable_files(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for release, rocm in {"2.13.0": "10.0.0", "2.14.0": "10.1.0", "2.15.0": "10.1.0"}.items():
            found |= self._torch(release, rocm, sorted(SHA256), CHIPS, large=False)
            found |= self._sdk(rocm, None, whole=True, large=False)
        return found


def link_tree(source: Path, target: Path) -> Path:
    """Give the mirror its own name for a cached folder, so that it outlives the cache."""

    def fill(folder: Path) -> None:
        shutil.copytree(
            source,
            folder,
            symlinks=True,
            dirs_exist_ok=True,
            copy_function=lambda old, new: link(Path(old), Path(new)),
        )

    return once(target, fill, key=source.name)


def general_copies() -> list[Path]:
    return [download(name.partition("-")[0], name, sha256) for name, sha256 in COPIES.items()]


def build_indexes(
    index: Path, sdk: Path, torches: Sequence[Path], pythons: Collection[str], more_copies: Sequence[Path]
) -> None:
    def compiling(family: str | None) -> list[Path]:
        return [dist for folder in (sdk, sdk / (family or MULTI_ARCH), *torches) for dist in dists_in(folder)]

    def fill(folder: Path) -> None:
        # A rebuilt package keeps its file name, so it gets a new address: a file must not change under its URL.
        edition = recipe(sdk.name, torches[0].name.rpartition("-")[2])
        write_indexes(folder / edition, [*general_copies(), *more_copies], compiling, real_pythons=pythons)

    contents = [each.name for each in (sdk, *torches, *more_copies)]
    once(index, fill, key=recipe(Path(__file__), Path(history.__file__), *contents))


def edition_in(index: Path) -> str:
    """The folder under `index` that holds the layouts."""
    return next(path.name for path in index.iterdir() if path.is_dir())


def write_indexes(
    index: Path,
    copies: Iterable[Path] = (),
    compiling: Callable[[str | None], list[Path]] = lambda family: [],
    **options: object,
) -> None:
    """`compiling` gives the real packages for a family, or for none. The options are those of `History`."""
    pool = index / "pool"
    pool.mkdir(parents=True)
    nights = Releases(pool, **options)
    for layout in LAYOUTS:
        real = [*copies, *(compiling(layout.family) if layout.path != LIVE else ())]
        files = nights.files(layout) | {dist.name: dist for dist in real}
        write_index(index / layout.path, files, flat=layout.path != LIVE, hashes=layout.path == ARCHIVE)
    releases = nights.stable_files() | {dist.name: dist for dist in [*copies, *compiling(None)]}
    write_index(index / STABLE, releases, flat=False)
    # A family that has an SDK and never had a torch.
    sdk_only = {dist.name: dist for dist in compiling("gfx90a") if not dist.name.startswith("torch")}
    write_index(index / "v2" / "gfx90a", sdk_only)
    shutil.rmtree(pool)


def write_index(folder: Path, files: Mapping[str, Path], *, flat: bool = True, hashes: bool = False) -> None:
    """The files lie beside the projects' folders if `flat`, and otherwise in them. None has a metadata file."""
    digest = functools.cache(sha256_of)
    projects: dict[str, dict[str, str]] = defaultdict(dict)
    for name, source in files.items():
        project = canonicalize_name(name.partition("-")[0])
        if project not in projects:
            (folder / project).mkdir(parents=True)
        link(source, folder / name if flat else folder / project / name)
        fragment = f"#sha256={digest(source)}" if hashes and source.stat().st_size < ONE_UPLOAD_BYTES else ""
        projects[project][name] = f"{'../' if flat else ''}{quote(name)}{fragment}"
    for project, links in projects.items():
        (folder / project / "index.html").write_text(_page(links))
    if projects:
        (folder / "index.html").write_text(_page({project: f"{project}/" for project in projects}))


def _page(links: dict[str, str]) -> str:
    rows = "".join(f'    <a href="{href}">{text}</a><br/>\n' for text, href in sorted(links.items()))
    return f"<!DOCTYPE html>\n<html><body>\n{rows}</body></html>\n"
