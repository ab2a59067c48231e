"""`--slurm` on a real Slurm. /dev/zero stands in for the GPU, and the world's stubs for torch and hipcc."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.gpu_world import make_testable
from tests.support.slurm import route_to, running_slurm
from tests.support.team import write_project
from tests.support.world import CELL, SETUP_PY, is_running, wait_for
from tests.support.world_index import PYTHON

OTHER = f"{PYTHON}-release2.9-gfx950-dcgpu"


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def login(world, slurm):
    world.env |= slurm.env
    return world


def start_hanging_build(login, slurm):
    """Returns once the job is in the project's setup.py, with that process's id."""
    marker = login.root / "compiling"
    hang = f"import time; open({str(marker)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    login.push({"setup.py": SETUP_PY.replace("# more", hang)})
    child = login.start("build", "--slurm", "--json")
    pid = wait_for(lambda: marker.exists() and marker.read_text())
    return child, slurm.jobs()[-1]["id"], pid


def test_the_daemons_listen_on_loopback_only(slurm):
    settings = dict(line.split("=", 1) for line in (slurm.root / "slurm.conf").read_text().splitlines())
    ports = {f"{int(settings[key]):04X}" for key in ("SlurmctldPort", "SlurmdPort")}
    with Path("/proc/net/tcp").open() as table:
        listening = [row[1].split(":") for row in map(str.split, table) if row[3] == "0A"]
    assert [address[-2:] for address, port in listening if port in ports] == ["7F", "7F"]


def test_builds_and_tests_go_to_their_own_partitions(login, slurm):
    make_testable(login)
    login.configure("slurm.build", partition="cpu", cpus=2, minutes=30, options={"comment": "a night's work"})
    login.configure("slurm.smoke.GFX94X-dcgpu", partition="mi300", gres="gpu:mi300:1", minutes=5)
    outputs = login.root / "outputs"
    flags = ["--torch", "2.9,2.8", "--gfx", "gfx94X-dcgpu,gfx950-dcgpu"]  # upstream has no 2.8
    built = login.json("build", "--slurm", *flags, code=4, env={"GITHUB_OUTPUT": outputs})
    assert [each["outcome"] for each in built] == ["built, not tested"] * 2 + ["failed"] * 2
    assert outputs.read_text() == "torch_version=2.9.1+rocm7.2.4\n"
    jobs = slurm.jobs()[-2:]
    assert {job["name"] for job in jobs} == {"build-release2.9-gfx94X-dcgpu", "build-release2.9-gfx950-dcgpu"}
    assert {(j["state"], j["partition"], j["limit"], j["cpus"]) for j in jobs} == {("COMPLETED", "cpu", "30:00", "2")}
    assert login.manifest()["lock"]["created"] == login.manifest(OTHER)["lock"]["created"]

    tested = {each["cell"]: each for each in login.json("smoke", "--slurm", "--torch", "2.9", code=2)}
    assert tested[CELL]["outcome"] == "passed"
    assert "which Slurm nodes have a GPU of gfx950-dcgpu" in tested[OTHER]["error"]
    job = slurm.jobs()[-1]
    assert (job["partition"], job["state"]) == ("mi300", "COMPLETED") and job["gres"].endswith("gpu:mi300:1")

    login.configure("slurm.smoke.gfx950-dcgpu", partition="mi300")
    (wrong,) = login.json("smoke", "--slurm", "--torch", "2.9", "--gfx", "gfx950-dcgpu", code=1)
    assert "Not tested: gfx950-dcgpu needs gfx950, and this machine has only gfx942" in wrong["error"]
    assert wrong["outcome"] == "built, not tested"
    (emulated,) = login.json("smoke", "--slurm", "--torch", "2.9", "--gfx", "gfx950-dcgpu", "--under", "env 'A=b c'")
    assert (emulated["outcome"], emulated["error"]) == ("built, not tested", None)
    assert json.loads((login.result(OTHER) / "smoke.json").read_text())["under"] == "env 'A=b c'"

    # The earlier success is still in the folder, and must not pass for this job's.
    login.configure("slurm.build", partition="closed")
    child = login.start("build", "--slurm", "--force", "--json")
    waiting = wait_for(lambda: [job for job in slurm.jobs() if job["state"] == "PENDING"])
    slurm.run("scancel", waiting[0]["id"])
    (cancelled,) = json.loads(child.communicate(timeout=60)[0])
    assert child.returncode == 1 and "CANCELLED, and the cell never reported" in cancelled["error"]


def test_the_users_variables_give_defaults_and_hide_no_job(login, slurm):
    login.configure("slurm.build", partition="cpu")
    defaults = {"SBATCH_WCKEY": "wheels", "SBATCH_PARTITION": "closed", "SBATCH_TIMELIMIT": "1"}
    harmful = {"SBATCH_ARRAY_INX": "1-2", "SBATCH_EXPORT": "NONE", "SBATCH_WAIT": "1", "SBATCH_OUTPUT": "elsewhere"}
    filters = {"SQUEUE_PARTITION": "mi300", "SQUEUE_NAMES": "mine", "SQUEUE_FORMAT2": "Name", "SQUEUE_STATES": "PD"}
    (built,) = login.json("build", "--slurm", env=defaults | harmful | filters)
    job = slurm.jobs()[-1]
    assert built["outcome"] == "built, not tested" and job["id"].isdigit() and not (login.home / "elsewhere").exists()
    assert (job["wckey"], job["partition"], job["limit"]) == ("wheels", "cpu", "4:00:00")


@pytest.mark.parametrize("name", ["100%j %x", "back\\slash%j"])
def test_the_work_folders_name_stays_text(login, slurm, name):
    login.push({"setup.py": "raise SystemExit('no luck')"})
    work = login.root / name
    login.run("build", "--slurm", code=1, env={"APEX_WHEELS_WORKDIR": work})
    (log,) = work.glob("slurm/*/job.log")
    assert "no luck" in log.read_text()
    assert slurm.jobs()[-1]["wckey"] == "(null)"  # a cluster that enforces wckeys refuses one that it does not know


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(login, slurm):
    with running_slurm() as far:
        login.env |= {"PATH": route_to(far, login.root / "router"), "SCANCEL_PARTITION": "mi300"}
        login.configure("slurm.build", options={"clusters": "far", "wckey": "wheels"})
        here = slurm.jobs()
        child, job, compiler = start_hanging_build(login, far)
        child.send_signal(signal.SIGINT)
        stderr = child.communicate(timeout=60)[1]
        assert child.returncode == 130 and f"Cancelling Slurm job {job} on far" in stderr
        wait_for(lambda: far.jobs()[-1]["state"] == "CANCELLED")
        assert far.jobs()[-1]["wckey"] == "wheels" and slurm.jobs() == here and not is_running(compiler)


def test_a_failure_on_the_node_is_told_with_its_cause(login):
    login.push({"version.txt": "1.11.0\n"})
    said = login.run("build", "--slurm", code=1).said
    assert "pairs with apex 1.9" in said and "logs/patch.log" in said


def test_a_refused_job_gives_slurms_reason(login):
    login.configure("slurm.build", partition="nowhere")
    assert "invalid partition" in login.run("build", "--slurm", code=2).said


def test_a_cancelled_job_fails_its_cell(login, slurm):
    child, job, compiler = start_hanging_build(login, slurm)
    assert login.json("status")[0]["outcome"] == "running"
    slurm.run("scancel", job)
    (outcome,) = json.loads(child.communicate(timeout=60)[0])
    assert child.returncode == 1 and f"Slurm job {job} is CANCELLED" in outcome["error"]
    assert login.json("status", code=1)[0]["outcome"] in ("interrupted", "failed")
    assert not is_running(compiler)


def test_a_job_past_its_time_limit_says_so(login, slurm):
    child, job, compiler = start_hanging_build(login, slurm)
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")  # a limit is whole minutes otherwise
    stdout, stderr = child.communicate(timeout=120)
    assert child.returncode == 1 and "TIMEOUT" in json.loads(stdout)[0]["error"] and "Raise `minutes`" in stderr
    assert not is_running(compiler)


def test_a_project_that_hangs_takes_no_other_with_it(login, slurm):
    hangs = write_project(login.root / "hangs", files={"setup.py": "import time; time.sleep(600)"})
    for name, origin in {"hangs": hangs, "sound": write_project(login.root / "sound")}.items():
        login.configure(f"projects.{name}", distribution=name, origin=origin, hipify="none")
    login.configure("slurm.build", cpus=1)
    child = login.start("build", "--slurm", "--project", "hangs,sound", "--json")

    def job_in(state, project):
        return [job["id"] for job in slurm.jobs() if job["name"].endswith(project) and job["state"] == state]

    wait_for(lambda: job_in("COMPLETED", "-sound"), seconds=400)
    slurm.run("scancel", *job_in("RUNNING", "-hangs"))
    outcomes = {each["project"]: each["outcome"] for each in json.loads(child.communicate(timeout=120)[0])}
    assert child.returncode == 1 and outcomes == {"hangs": "failed", "sound": "built, not tested"}


def test_ctrl_c_cancels_the_jobs(login, slurm):
    child, job, compiler = start_hanging_build(login, slurm)
    child.send_signal(signal.SIGINT)
    _, stderr = child.communicate(timeout=60)
    assert child.returncode == 130 and f"Cancelling Slurm job {job}" in stderr and "Traceback" not in stderr
    wait_for(lambda: slurm.jobs()[-1]["state"] == "CANCELLED")
    assert not is_running(compiler)
