import itertools
import shutil

import pytest

from tests.support import upstreams
from tests.support.sites import Desk, FolderSite
from tools.mirror.server import serve


@pytest.fixture
def site(tmp_path):
    return FolderSite(tmp_path / "the index")


@pytest.fixture
def desk(tmp_path, site):
    return Desk(tmp_path / "home", site)


@pytest.fixture(scope="session")
def upstream_files(tmp_path_factory):
    upstreams.fill(folder := tmp_path_factory.mktemp("upstreams"))
    return folder


@pytest.fixture
def upstream(upstream_files, tmp_path, monkeypatch):
    """Serves `amd/`, and `pypi/` as the default index."""
    with serve(shutil.copytree(upstream_files, tmp_path / "upstreams")) as server:
        upstreams.use_default_index(monkeypatch, f"{server.url}/pypi/", tmp_path / "uv")
        settings = tmp_path / "upstream.toml"
        settings.write_text(f'[indexes.stand-in]\nurl = "{server.url}/amd/"\npublic = true')
        monkeypatch.setenv("APEX_WHEELS_CONFIG", str(settings))
        yield server


@pytest.fixture
def build(desk, upstream):
    def one(python=upstreams.HERE, branch="release/2.9", *gfx, torch=upstreams.OLD_TORCH, **options):
        usual = {"version": upstreams.OLD, "requires": ["cxxfilt"], "payload": b"us"}
        return desk.build(python, branch, *gfx, **usual | {"packages": upstreams.locked(upstream.url, torch)} | options)

    return one


@pytest.fixture
def fresh(tmp_path):
    numbers = itertools.count()
    return lambda: upstreams.Environment(tmp_path / f"env {next(numbers)}")


@pytest.fixture
def public(desk, site):
    """Puts a web server in front of the folder, as the dev channel's address."""
    with serve(site.root) as server:
        site.url = f"{server.url}/"
        desk.configure(f'[channels.dev]\nroot = "{site.to}"\nurl = "{site.url}"')
        yield server
