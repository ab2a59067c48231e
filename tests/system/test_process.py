import signal
import sys
import threading
from pathlib import Path

import pytest

from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed
from apex_wheels.system.workspace import exclusive
from tests.support.world import is_running


@pytest.mark.slow
def test_a_time_limit_ends_grandchildren_in_other_process_groups():
    script = (
        "import subprocess as s; c = s.Popen(['sleep', '600'], process_group=0); print(c.pid, flush=True); c.wait()"
    )
    result = process.run([sys.executable, "-c", script], idle_timeout=2, check=False)
    assert result.timed_out and not result.ok
    assert not is_running(int(result.stdout))


def test_arguments_stay_text_and_credentials_stay_out_of_logs(tmp_path):
    log, word = tmp_path / "log", "https://me:s3cr@t@host/$(touch x); y"
    with pytest.raises(StageFailed) as failure:
        process.run(["sh", "-c", 'echo "$0"; exit 7', word], cwd=tmp_path, log=log)
    assert "exited with 7" in str(failure.value)
    assert "https://host/$(touch x); y\n" in log.read_text()
    assert "s3cr" not in log.read_text() + str(failure.value)
    assert not Path(tmp_path, "x").exists()


def test_a_missing_program_is_named():
    with pytest.raises(StageFailed, match="Cannot start no-such-program"):
        process.run(["no-such-program"])
    with pytest.raises(StageFailed, match="Cannot give true its arguments"):
        process.run(["true", "\0"])


@pytest.mark.slow
def test_a_signal_reaches_a_cell_that_waits_for_another_run(tmp_path):
    endings = []

    def cell():
        with pytest.raises(process.Interrupted) as ending, exclusive(tmp_path / "cell"):
            pass
        endings.append(ending.type)

    with exclusive(tmp_path / "cell"), process.stop_on_signals():
        waiting = threading.Thread(target=cell, daemon=True)
        waiting.start()
        with pytest.raises(process.Interrupted):
            signal.raise_signal(signal.SIGTERM)
        waiting.join(10)
        assert endings == [process.Interrupted]


def test_an_ordinary_exit_leaves_no_process_or_pipe_to_warn_of():
    script = "from apex_wheels.system import process; process.run(['true'])"
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", script]
    assert process.run(command, cwd=Path(process.__file__).parents[2]).stderr == ""
