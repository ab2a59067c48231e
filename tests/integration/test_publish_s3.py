"""Publishing to a real MinIO, through the real awscli and botocore."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
from packaging.version import Version

from apex_wheels.plan.config import load_config
from apex_wheels.plan.matrix import Selection
from apex_wheels.publish import awscli, gate, readback, upload
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.s3 import open_bucket
from apex_wheels.records.channels import Channel
from apex_wheels.system.workspace import Workspace
from tests.support.publish_suite import PublishSuite, StoreSuite, UpkeepSuite
from tests.support.results import make_result, make_wheel
from tests.support.s3 import KEY, Relay, Sts, free_port, running_minio, tool
from tests.support.sites import INDEX, BucketSite, Desk, FolderSite, get

APEX_WHEELS = Path(sys.executable).with_name("apex-wheels")
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(autouse=True)
def aws(closed_world, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("PATH", f"{tool('aws').parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def relay(minio, monkeypatch):
    with Relay(minio) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture
def site(minio):
    return BucketSite(minio)


@pytest.fixture
def desk(tmp_path, site):
    return Desk(tmp_path / "home", site)


@pytest.fixture
def one_client(aws, monkeypatch):
    """Lets a test's many commands share one client, which takes a while to make."""
    monkeypatch.setattr(awscli, "connect", functools.cache(awscli.connect))


@pytest.mark.usefixtures("one_client")
class TestBucket(StoreSuite, PublishSuite, UpkeepSuite):
    pass


def publish_rounds(home, root, number, rounds, barrier):
    destination, config = Destination("dev", Channel(), root, None), load_config(home)
    policy = gate.Policy(config)
    with destination.open() as store:
        for turn in range(rounds):
            make_result(home / "dist", version=f"1.{turn}+publisher.{number}")
            judged = gate.judge(Workspace(home, home, home), Selection(), policy, None)
            barrier.wait(300)
            try:
                upload.carry_out(destination, store, upload.plan(store, judged, policy), policy)
            except BaseException:
                barrier.abort()
                raise
            barrier.wait(300)


@pytest.mark.parametrize(("kind", "rounds"), [("bucket", 15), ("directory", 4)])
def test_8_publishers_at_once_lose_no_entry(kind, rounds, site, tmp_path):
    site = site if kind == "bucket" else FolderSite(tmp_path / "index")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(8, context) as pool:
        barrier = manager.Barrier(9)
        runs = [
            pool.submit(publish_rounds, tmp_path / str(n), site.to.rstrip("/"), n, rounds, barrier) for n in range(8)
        ]
        counts = []
        with contextlib.suppress(threading.BrokenBarrierError):
            for _ in range(rounds):
                barrier.wait(300)
                barrier.wait(300)
                counts.append({len(site.packages()), len(site.packages(page="index.html")), len(site.json_files())})
        assert [run.exception() for run in runs] == [None] * 8
    assert counts == [{8 * done} for done in range(1, rounds + 1)]
    best = max(
        (each for each in site.packages().values() if not each.is_yanked), key=lambda each: Version(each.version)
    )
    assert (
        best.version.startswith(f"1.{rounds - 1}+")
        and quote(best.filename) in get(f"{site.url}{INDEX}apex-release2.9.txt").decode()
    )


@pytest.mark.usefixtures("one_client")
def test_kill_9_after_every_write_leaves_no_dangling_link_and_a_rerun_heals(minio, relay, tmp_path):
    def killed_after(writes, desk):
        """The relay lets exactly so many writes through. Says whether the publisher wanted more."""
        count, lock, limit = [0], threading.Lock(), threading.Event()

        def stop(method, _path):
            with lock:
                count[0] += method == "PUT"
                if method == "PUT" and count[0] > writes:
                    limit.set()
                    child.kill()
                    return 503, "SlowDown"
            return None

        with Relay(minio) as fuse:
            fuse.before = stop
            command = [APEX_WHEELS, "publish", "--dev", "--to", desk.site.to]
            settings = os.environ | {"AWS_ENDPOINT_URL": fuse.endpoint, "TMPDIR": str(tmp_path)}
            child = subprocess.Popen(command, cwd=desk.home, env=settings, stdout=subprocess.DEVNULL)
            assert child.wait() == (-9 if limit.is_set() else 0)
        return limit.is_set()

    for writes in range(100):
        desk = Desk(tmp_path / str(writes), BucketSite(minio))
        wheel = desk.build()
        if not killed_after(writes, desk):
            break
        desk.site.assert_no_link_dangles()
        desk.dev("publish")
        assert list(desk.site.packages()) == [wheel.name]
        desk.dev("verify-index")
    assert writes == len(desk.site.snapshot()) + 1  # every key once, and the catalog twice


def test_opening_a_bucket_is_free_and_each_operation_is_one_request(site, relay):
    with open_bucket(site.bucket, "", 30) as store:
        store.url()
        store.put("key", bytes(9 * 2**20))  # above awscli's multipart threshold
        store.stat("key")
        store.read("key")
        store.listing("")
        store.delete("key")
    assert [method for method, _ in relay.seen] == ["PUT", "HEAD", "GET", "GET", "DELETE"]


def test_passing_faults_are_retried(desk, site, relay):
    faults = {".whl": (500, "InternalError"), "_catalog.json": (409, "ConditionalRequestConflict")}
    faults["apex/index.html"] = (503, "SlowDown")
    unanswered = {".metadata", "_catalog.json", "apex/index.json"}

    def take(method, path, kinds):
        return next((ending for ending in kinds if method == "PUT" and path.endswith(ending)), None)

    relay.before = lambda method, path: faults.pop(take(method, path, list(faults)), None)
    relay.after = lambda method, path: (
        (ending := take(method, path, list(unanswered))) and not unanswered.remove(ending)
    )
    wheel = desk.release()
    assert not faults and not unanswered
    assert list(site.packages()) == [wheel.name]
    site.assert_no_link_dangles()


@pytest.mark.parametrize(
    ("fault", "code", "message", "attempts"),
    [
        ((500, "InternalError"), 4, "S3 is unreachable or failing", 2),
        ("silence", 4, "timeout", 2),
        ((403, "AccessDenied"), 2, "Access denied", 1),
    ],
)
def test_lasting_faults_end_clearly_with_nothing_half_published(
    desk, site, relay, monkeypatch, fault, code, message, attempts
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    desk.configure("[channels.dev]\ntimeout_seconds = 3" if fault == "silence" else "")
    desk.build()
    desk.build("3.11")
    over = threading.Event()

    def fail(method, path):
        if method == "PUT" and path.endswith("cp312-none-any.whl"):
            return (over.wait(60), (500, "InternalError"))[1] if fault == "silence" else fault
        return None

    relay.before = fail
    assert message in desk.dev("publish", code=code).err
    over.set()
    assert sum(method == "PUT" and path.endswith("cp312-none-any.whl") for method, path in relay.seen) == attempts
    assert not [key for key in site.snapshot() if key.endswith(("/", ".html", "_catalog.json"))]
    relay.heal()
    desk.configure("")
    desk.dev("publish")
    assert len(site.packages()) == 2


@pytest.mark.parametrize(
    ("variables", "bucket", "code", "message"),
    [
        ({}, "no-such-bucket", 2, "The bucket no-such-bucket does not exist"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, 2, "credentials are missing or not valid"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, None, 2, "credentials are missing or not valid"),
        ({"AWS_PROFILE": "absent"}, None, 2, "absent"),
        ({"AWS_ENDPOINT_URL": "closed", "AWS_MAX_ATTEMPTS": "2"}, None, 4, "S3 is unreachable"),
    ],
)
def test_wrong_settings_are_named(desk, site, monkeypatch, variables, bucket, code, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("closed", f"http://127.0.0.1:{free_port()}"))
    desk.build()
    said = desk.invoke("publish", "--dev", "--to", f"s3://{bucket or site.bucket}", code=code).err
    assert message in said and "secret" not in said
    assert site.snapshot() == {}


@pytest.fixture(scope="module")
def awscli_v1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awscli-v1")
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, folder], check=True)
    subprocess.run([UV, "pip", "install", "-q", "-p", folder, "awscli<2"], check=True)
    return folder / "bin" / "aws"


@pytest.mark.parametrize("with_extra", [True, False])
@pytest.mark.parametrize("major", [1, 2])
def test_both_awsclis_with_a_profile(major, with_extra, awscli_v1, minio, site, tmp_path, monkeypatch):
    program = awscli_v1 if major == 1 else tool("aws")
    assert subprocess.check_output([program, "--version"], text=True).startswith(f"aws-cli/{major}.")
    if not with_extra:
        monkeypatch.setitem(sys.modules, "botocore.session", None)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    keys = [f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "config").write_text(
        "\n".join(["[profile wheels]", "output = text", f"endpoint_url = {minio.endpoint}", *keys])
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "wheels")

    if with_extra:
        desk = Desk(tmp_path / "home", site)
        wheel = desk.build()
        assert "for each request" not in desk.dev("publish").err
        assert list(site.packages()) == [wheel.name]
        return
    with Destination("dev", Channel(), site.to.rstrip("/"), None).open() as store:
        assert store.url() == site.url
        assert store.put("a+b/", b"page")
        assert not store.put("a+b/", b"other")
        content, tag = store.read("a+b/")
        assert store.put("a+b/", content + b" two", tag)
        assert store.stat("absent") is None
        assert store.listing("").folders == {"a+b"}
    assert get(f"{site.url}a%2Bb/") == b"page two"


def test_the_s3_extra_needs_no_aws_on_path(desk, site):
    desk.build()
    settings = os.environ | {"PATH": str(desk.home)}
    subprocess.run([APEX_WHEELS, "publish", "--dev", "--to", site.to], cwd=desk.home, env=settings, check=True)
    assert len(site.packages()) == 1


def test_a_role_that_aws_has_assumed_with_mfa_needs_no_second_code(desk, site, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile me]\naws_access_key_id = me\naws_secret_access_key = mine\n[profile wheels]\nsource_profile = me\n"
        "role_arn = arn:aws:iam::111111111111:role/wheels\nmfa_serial = arn:aws:iam::111111111111:mfa/me\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with Sts(lambda request: KEY if request["TokenCode"] == "123456" else None) as sts:
        settings = {"HOME": tmp_path, "AWS_CONFIG_FILE": tmp_path / "config", "AWS_PROFILE": "wheels"}
        for name, value in (settings | {"AWS_ENDPOINT_URL_STS": sts.endpoint}).items():
            monkeypatch.setenv(name, str(value))
        command = [tool("aws"), "configure", "export-credentials"]
        subprocess.run(command, input=b"123456\n", capture_output=True, start_new_session=True, check=True)
        desk.build()
        assert "for each request" not in desk.dev("publish").err
    assert len(sts.seen) == len(site.packages()) == 1


def test_ctrl_c_during_an_upload_stops_at_once(desk, site, relay):
    desk.build()
    uploading, over = threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and path.endswith(".whl"):
            uploading.set()
            over.wait(120)

    relay.before = hold
    desk.configure("[channels.dev]\ntimeout_seconds = 120")
    command = [APEX_WHEELS, "publish", "--dev", "--to", site.to]
    with subprocess.Popen(command, cwd=desk.home, stderr=subprocess.PIPE, text=True) as child:
        assert uploading.wait(60)
        child.send_signal(signal.SIGINT)
        said = child.communicate(timeout=60)[1]
    over.set()
    assert (child.returncode, said.splitlines()[-1]) == (130, "Interrupted.")
    assert site.packages() == {}


def test_more_than_1000_keys(desk, site, relay, tmp_path):
    theirs = make_wheel(tmp_path, "apex", "0.1")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: site.put(f"{INDEX}a-{number}.txt", b""), range(1001)))
    site.put(INDEX + theirs.name, theirs.read_bytes())  # on the listing's second page
    ours = desk.release()
    assert set(site.packages()) == {ours.name, theirs.name}
    assert any("continuation-token" in path for _, path in relay.seen)


def test_a_private_bucket_is_read_back_with_credentials(minio, tmp_path):
    desk = Desk(tmp_path, BucketSite(minio, prefix="", public=False))
    desk.build()
    assert "is not public" in desk.dev("publish").err


def test_a_public_address_that_does_not_serve_the_wheel_is_an_error(desk, site, minio, monkeypatch):
    monkeypatch.setattr(readback, "PAUSES", (0.01,))
    with Relay(minio) as cdn:
        cdn.before = lambda _, path: (404, "NoSuchKey") if path.endswith(".whl") else None
        desk.configure(f'[channels.dev]\nroot = "{site.to}"\nurl = "{cdn.endpoint}/{site.bucket}/{site.prefix}"')
        wheel = desk.build()
        assert "answers 404" in desk.invoke("publish", "--dev", code=1).err
        assert not (wheel.parent / "published.json").exists()
        cdn.heal()
        assert cdn.endpoint in desk.invoke("publish", "--dev", "--json").json["published"][0]["pip"]


@pytest.mark.parametrize("answer", [(301, "PermanentRedirect"), (400, "IllegalLocationConstraintException")])
def test_another_regions_answer_on_reading_back_is_no_success(desk, relay, monkeypatch, answer):
    monkeypatch.setattr(readback, "PAUSES", ())
    carry_on = upload.read_back

    def from_another_region(*arguments):
        relay.before = lambda method, path: answer if path.endswith("/") else None
        carry_on(*arguments)

    monkeypatch.setattr(upload, "read_back", from_another_region)
    wheel = desk.build()
    said = desk.dev("publish", code=1).err
    assert f"answers {answer[0]}" in said and "AWS_REGION" in said
    assert not (wheel.parent / "published.json").exists()
