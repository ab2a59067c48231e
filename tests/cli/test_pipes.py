"""Output reads the same in a pipe, such as a CI job's log, as on a terminal."""

import os
import subprocess


def test_an_error_follows_the_report_that_it_sums_up(world):
    log, _ = world.start("doctor", "--need", "test", stderr=subprocess.STDOUT).communicate()
    assert log.rindex("Fix: ") < log.rindex("error: "), log


def test_a_reader_that_has_left_ends_the_run_quietly(world):
    reader, writer = os.pipe()
    os.close(reader)
    child = world.start("matrix", stdout=writer)
    os.close(writer)
    _, said = child.communicate()
    assert (child.returncode, said) == (141, "")
