"""Which host compiler a build takes. tests/integration/test_portable.py has the real pinned one."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from apex_wheels.environment import host
from apex_wheels.plan.resolve import _HOST_COMPILER
from apex_wheels.records.manifest import read_lock
from apex_wheels.system import conda
from apex_wheels.system.errors import StageFailed, UpstreamError
from apex_wheels.system.model import read_toml
from tests.support.conda_channel import PACKAGE, TARGET, locked_with, logging_compiler, small_channel
from tests.support.world import REPOSITORY, write_files

PINNED = "g++ (pinned) 12.4.0"


@pytest.fixture
def pins(world, monkeypatch):
    monkeypatch.delenv("CXX")
    return small_channel(world)


@pytest.fixture
def channel(world, pins):
    return world.root / "channel"


@pytest.fixture
def choose(world, pins):
    """The host compiler of a job that has only what the choice reads."""

    def choose(address=None, packages=pins, libraries=()):
        job = SimpleNamespace(
            title="cell",
            lock=SimpleNamespace(host_compiler=packages),
            recipe=SimpleNamespace(host_libraries=libraries),
            toolchain=SimpleNamespace(title="ROCm"),
            workspace=SimpleNamespace(cache=world.root / "cache"),
            config=SimpleNamespace(compiler=SimpleNamespace(conda_channel=address)),
        )
        return host.host_compiler(host.pinned_folder(job, world.root / "sdk"), None)

    return choose


@pytest.mark.slow
def test_a_build_stops_until_it_can_be_had(world, call, channel, pins):
    env = locked_with(world, call, pins)
    (channel / PACKAGE).rename(world.root / "away")
    said = world.run("build", env=env, code=UpstreamError.exit_code).said
    assert "compiler.conda_channel" in said and 'build.host_compiler = "machine"' in said
    assert not list(world.result().glob("*.whl"))

    (world.root / "away").rename(channel / PACKAGE)
    world.run("build", env=env)
    assert world.manifest()["versions"]["host_compiler"] == PINNED
    assert world.manifest()["lock"]["host_compiler"] == pins


@pytest.mark.slow
def test_the_setting_leaves_it_out_of_the_lock_and_a_released_lock_has_none(world, call):
    def locked():
        call("lock", "--out", "lock.json")
        return json.loads((world.home / "lock.json").read_text())["host_compiler"]

    assert locked() == read_toml(_HOST_COMPILER) and any("sysroot_linux-64-2.28" in path for path in locked())
    world.configure("build", host_compiler="machine")
    assert locked() == {}
    assert read_lock(REPOSITORY / "tests/records/stored/v1/lock.json").host_compiler == {}


def test_where_the_machines_compiler_is_wanted_nothing_is_fetched(world, choose, monkeypatch):
    assert choose(packages={}).program == host.find_host_compiler()
    assert choose(libraries=("libjpeg.so*",)).program == host.find_host_compiler()
    write_files(world.root, {"mine/g++-99": logging_compiler(world.root / "log", "mine 99")})
    monkeypatch.setenv("CXX", f"ccache {world.root / 'mine/g++-99'}")
    assert choose().description == "mine 99"
    assert not (world.root / "cache").exists()


def test_condas_own_variable_names_the_mirror_and_a_damaged_copy_is_made_again(world, choose, channel, monkeypatch):
    channel.rename(world.root / "conda-forge")
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"{world.root.as_uri()}/")
    first = choose()
    assert first.description == PINNED
    for damage in (lambda path: path.write_text(""), Path.unlink):
        damage(first.program)
        assert choose() == first


def test_a_file_with_other_bytes_is_an_error_and_never_unpacked(choose, channel, world):
    with (channel / PACKAGE).open("ab") as package:
        package.write(b"\0")
    with pytest.raises(StageFailed, match="its SHA-256 differs"):
        choose(channel.as_uri())
    assert not list((world.root / "cache").rglob(f"{TARGET}-g++"))


def test_a_silent_server_is_waited_for_once_and_its_password_stays_secret(choose, monkeypatch, caplog):
    monkeypatch.setattr(conda, "_TIMEOUTS", (0.1, 0.1))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(3):
            with pytest.raises(UpstreamError) as raised:
                choose(f"http://user:secret@127.0.0.1:{server.getsockname()[1]}/c")
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "secret" not in caplog.text + str(raised.value)


def test_it_is_not_mixed_with_the_systems_headers_or_run_on_another_cpu(world, choose, channel, monkeypatch, caplog):
    caplog.set_level("INFO", "apex_wheels")
    write_files(world.root, {"sdk/include/stdio.h": ""})  # as in /usr
    assert choose(channel.as_uri()).pinned_folder is None and "lie among the system's" in caplog.text
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    assert choose(channel.as_uri()).pinned_folder is None and "this machine is aarch64" in caplog.text
