"""Which compiler cache a build takes. tests/integration/test_rebuilds.py has the real pinned ccache."""

import tarfile

import pytest

from apex_wheels.compile import cache
from apex_wheels.records.settings import Compiler
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.workspace import sha256_of
from tests.support.world import write_files


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The pinned one. This machine has a ccache and an sccache of its own too."""
    write_files(tmp_path, dict.fromkeys(("own/ccache", "own/sccache"), "#!/bin/sh\n"))
    monkeypatch.setenv("PATH", str(tmp_path / "own"))
    path = tmp_path / "ccache-1-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        archive.add(tmp_path / "own/ccache", "bin/ccache")
    write_files(tmp_path, {"pins.toml": f'"{path.name}" = "{sha256_of(path)}"'})
    monkeypatch.setattr(cache, "PINS", tmp_path / "pins.toml")
    return path


@pytest.fixture
def choose(tmp_path, package):
    def choose(name="auto"):
        return cache.choose_cache(Compiler(cache=name, conda_channel=tmp_path.as_uri()), tmp_path / "cache").program

    return choose


def test_the_pinned_one_is_the_default_and_needs_the_channel_once(tmp_path, choose, package):
    pinned = choose()
    assert pinned.startswith(str(tmp_path / "cache"))
    package.unlink()
    assert choose() == pinned
    assert [choose("ccache"), choose("sccache")] == [str(tmp_path / "own" / name) for name in ("ccache", "sccache")]


def test_without_the_channel_the_machines_own_serves_or_none_but_never_sccache(tmp_path, choose, package):
    package.unlink()
    assert choose() == str(tmp_path / "own/ccache")
    (tmp_path / "own/ccache").unlink()
    assert choose() is None
    with pytest.raises(UsageError, match="not on PATH"):
        choose("ccache")


def test_other_bytes_are_an_error_although_the_machine_has_its_own(choose, package):
    package.write_bytes(package.read_bytes() + b"\0")
    with pytest.raises(StageFailed, match="its SHA-256 differs"):
        choose()
