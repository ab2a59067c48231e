import os

import pytest

from tests.support.world_index import PYTHON
from tools.mirror.build import DEFAULT_ROOT, build_mirror, environment, over_http
from tools.mirror.cache import cache_dir

# Read before any test moves the cache: the mirror's downloads and real objects are worth keeping between runs.
REAL_CACHE = cache_dir().parent


@pytest.fixture(scope="session")
def mirror_built():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APEX_WHEELS_CACHE", str(REAL_CACHE))
        build_mirror(DEFAULT_ROOT, [PYTHON])


@pytest.fixture(scope="session")
def mirror_served(mirror_built):
    with over_http() as served:
        yield served


@pytest.fixture
def mirror(world, mirror_served, monkeypatch):
    """A `world` whose commands see the mirror: real hipcc, a compile-only torch and the 2021 apex.

    Its indexes are served over HTTP by `bucket`, which counts the bytes of this test.
    """
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(REAL_CACHE))
    monkeypatch.delenv("CXX")
    world.env = {**environment(DEFAULT_ROOT, os.environ), "PYTHONPATH": world.env["PYTHONPATH"]}
    (world.home / "apex-wheels.toml").unlink()  # the small world's own settings would be read too
    world.bucket, settings = mirror_served
    world.bucket.sent.clear()
    world.env["APEX_WHEELS_CONFIG"] = str(settings)
    return world
