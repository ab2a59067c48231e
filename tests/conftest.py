import os

import pytest

from tests.support.in_process import Call
from tests.support.world import World


@pytest.fixture(autouse=True)
def closed_world(monkeypatch, tmp_path_factory):
    """No test reaches GitHub or AWS, or sees the developer's settings and git identity."""
    for name in [name for name in os.environ if name.startswith(("APEX_WHEELS_", "AWS_", "GITHUB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # Many containers set it, and it hides a missing flush.
    for name, value in {
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "CXX": "g++",  # in place of the pinned host compiler, which is a large download
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "APEX_WHEELS_CACHE": str(tmp_path_factory.getbasetemp() / "cache"),
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def world(tmp_path, tmp_path_factory, closed_world):
    return World(tmp_path, shared=tmp_path_factory.getbasetemp())


@pytest.fixture
def call(world, capsys):
    return Call(world, capsys)
