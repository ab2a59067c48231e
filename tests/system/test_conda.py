import socket

import pytest

from apex_wheels.system import conda
from apex_wheels.system.errors import StageFailed, UpstreamError
from tools.mirror.server import serve


def test_each_failure_of_a_download_is_explained_without_the_password(tmp_path, monkeypatch, closed_world):
    def provide(channel, name):
        conda.provide("a compiler", {name: "0" * 64}, channel.replace("://1", "://me:s3cret@1"), tmp_path / "cache")

    (tmp_path / "other.conda").write_text("other bytes")
    with serve(tmp_path) as served:
        for channel in (tmp_path.as_uri(), served.url):
            with pytest.raises(StageFailed, match="its SHA-256 differs"):
                provide(channel, "other.conda")
            with pytest.raises(UpstreamError, match="conda_channel") as absent:
                provide(channel, "absent.conda")
            assert "s3cret" not in str(absent.value)
    monkeypatch.setattr(conda, "_TIMEOUTS", (0.1, 0.1))
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UpstreamError, match="timed out") as silent:
        provide(f"http://127.0.0.1:{server.getsockname()[1]}", "other.conda")
    assert "s3cret" not in str(silent.value)
