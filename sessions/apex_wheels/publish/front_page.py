"""Writes what a channel derives from all its catalogs: the requirements files, and the front page."""

import functools
import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import jinja2

from apex_wheels.publish import pages
from apex_wheels.publish.catalog import Catalog
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.fact_log import DamagedCatalog
from apex_wheels.publish.index import FamilyIndex, index_folder, indexes_in
from apex_wheels.publish.lines import ALL, PIP, UV
from apex_wheels.publish.overview import FamilyView, project_order
from apex_wheels.publish.requirements import requirements_files
from apex_wheels.publish.sets import Stock
from apex_wheels.publish.store import Store, parallel

logger = logging.getLogger(__name__)

SPARE_NAME = "apex-wheels.html"


def front_keys(store: Store) -> list[str]:
    """The root's page, unless somebody else has one there."""
    keys = store.page_keys("")
    taken = any(page and not pages.is_ours(page) for page in parallel(store.content, keys))
    return [SPARE_NAME] if taken else keys


def write_front_page(destination: Destination, store: Store) -> None:
    """The requirements files go first, since the page names them."""
    requirements_keys = list(render_requirements(destination, store))
    if requirements_keys:
        store.rewrite(requirements_keys, lambda: defaultdict(bytes, render_requirements(destination, store)))
    keys = front_keys(store)
    store.rewrite(keys, lambda: dict.fromkeys(keys, render_front_page(destination, store)))


def render_requirements(destination: Destination, store: Store) -> dict[str, bytes]:
    """By key."""
    base_url = destination.base_url(store)
    files = {}
    for family, released, staged in _catalogs(store):
        for staging, catalogs in ((False, [released]), (True, [released, staged])):
            stock = Stock.of(base_url, family, *(catalog.files for catalog in catalogs))
            revisions = sum((Counter(catalog.page_revisions) for catalog in catalogs), Counter[str]())
            for name, content in requirements_files(stock, staging, revisions).items():
                files[index_folder(family, staging) + name] = content
    return files


def render_front_page(destination: Destination, store: Store) -> bytes:
    base_url, catalogs = destination.base_url(store), list(_catalogs(store))
    views = [FamilyView(base_url, family, released.files, staged.files) for family, released, staged in catalogs]
    families = [view for view in views if view.rows]
    page = _template().render(
        channel=destination.channel,
        revision=sum(released.revision + staged.revision for _, released, staged in catalogs),
        families=families,
        projects=sorted({project for view in families for project in view.projects}, key=project_order),
        installer=shlex.join(["apex-wheels", "install", "--from", base_url, "--project", ALL]),
        pip=PIP,
        uv=UV,
    )
    return page.encode()


def _catalogs(store: Store) -> Iterator[tuple[str, Catalog, Catalog]]:
    """Each family, with its released catalog and that of its staging."""
    indexes = indexes_in(store)
    places = [(index.family, index.staging) for index in indexes]
    found = dict(zip(places, parallel(_readable_catalog, indexes), strict=True))
    for family in sorted({index.family for index in indexes}, key=_family_order):
        yield family, found.get((family, False), Catalog()), found.get((family, True), Catalog())


def _family_order(family: str) -> tuple[int, str]:
    """gfx94X comes before gfx120X."""
    return len(family.partition("-")[0]), family


def _readable_catalog(index: FamilyIndex) -> Catalog:
    try:
        return index.catalog()
    except DamagedCatalog as error:
        logger.warning("The front page leaves out %s. %s", index.folder, error)
        return Catalog()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string((Path(__file__).with_name("templates") / "front.html").read_text(encoding="utf-8"))
