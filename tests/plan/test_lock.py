"""Resolving a lock: real git origins and a real index, read by real uv."""

import contextlib
import functools
import http.server
import json
import socket
import threading

import pytest

from apex_wheels.pipeline.planner import Flags, Planner
from apex_wheels.plan.packages import pinned_version
from apex_wheels.records.cell import Cell
from apex_wheels.records.lock import Lock
from apex_wheels.records.manifest import read_lock
from apex_wheels.system import dead_hosts
from apex_wheels.system.errors import NewerFormat, UpstreamError, UsageError
from apex_wheels.system.git_cache import GitCache
from tests.support.world import PYTHON, commit, git
from tests.support.world_index import Index

RELEASE, NIGHTLY = Cell(PYTHON, "release/2.9", "gfx94X-dcgpu"), Cell(PYTHON, "nightly", "gfx94X-dcgpu")
OTHER_FAMILY = Cell(PYTHON, "release/2.9", "gfx950-dcgpu")


@pytest.fixture
def apex_of(lock):
    def resolve(cell=RELEASE, **flags):
        sources = lock(cell, packages=False, **flags).sources_of(cell)
        return sources.problem or sources.projects["apex"]

    return resolve


@pytest.mark.slow
def test_a_release_takes_its_pin_and_nightly_takes_master(world, apex_of):
    pinned, master = git(world.apex, "rev-parse", "HEAD"), world.push({"new": "1"}, pin=False)
    commit(world.pytorch, {}, branch="nightly")
    assert (apex_of().commit, apex_of().chosen_by) == (pinned, "pin")
    assert (apex_of(NIGHTLY).commit, apex_of(NIGHTLY).branch) == (master, "master")
    assert apex_of(NIGHTLY, require_related_commit=True).commit == pinned


def test_only_the_pin_file_is_fetched_from_pytorch(world, apex_of, monkeypatch):
    monkeypatch.setenv("APEX_WHEELS_CACHE", str(world.root / "cache"))
    commit(world.pytorch, {"aten/huge.cpp": "not wanted"})
    assert apex_of().chosen_by == "pin"
    copy = GitCache(world.root / "cache" / "git", 1).single_files(world.pytorch.as_uri())
    kinds = git(copy.path, "cat-file", "--batch-all-objects", "--batch-check=%(objecttype)").split()
    assert (kinds.count("blob"), kinds.count("commit")) == (1, 1)


def test_a_missing_pin_never_becomes_master(world, apex_of):
    commit(world.pytorch, {"related_commits": "ubuntu|pytorch|torchvision|main|" + "a" * 40 + "|x"})
    assert "no row for apex" in apex_of().cause


@pytest.mark.slow
def test_therocks_flags(world, apex_of):
    first, second = git(world.apex, "rev-parse", "HEAD"), world.push({"new": "1"}, pin=False)
    git(world.apex, "tag", "-a", "v2", "-m", "v2")
    git(world.apex, "update-ref", "refs/pull/7/head", first)
    assert {apex_of(repo_hashtag=ref).commit for ref in ("master", "v2", "HEAD", second, second[:9])} == {second}
    assert {apex_of(repo_hashtag=ref).commit for ref in ("pull/7/head", "refs/pull/7/head")} == {first}
    assert apex_of(gitrepo_origin="~nobody-here/apex", repo_hashtag="master").exit_code == 4
    with pytest.raises(UsageError, match="no such folder"):
        apex_of(torch_dir="~nobody-here/pytorch")
    assert apex_of(repo_hashtag="--upload-pack=x").exit_code == 2
    assert f"pins apex at {first}" in apex_of(repo_hashtag="master", require_related_commit=True).cause
    git(world.root, "clone", "-q", "apex", "fork")
    fork = apex_of(gitrepo_origin="../fork")
    assert (fork.repo, fork.commit) == (str(world.root / "fork"), first)
    world.pin(second)
    git(world.root, "clone", "-q", "pytorch", "my torch")
    world.pin(first)
    assert apex_of(torch_dir="../my torch").commit == second


def test_the_users_own_url_rewriting_applies(world, apex_of, monkeypatch):
    world.configure("projects.pytorch", origin="https://example.invalid/pytorch")
    assert apex_of().exit_code == 4
    (world.root / "gitconfig").write_text(f'[url "{world.root.as_uri()}/"]\ninsteadOf = https://example.invalid/\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(world.root / "gitconfig"))
    assert apex_of().chosen_by == "pin"


@pytest.mark.slow
def test_a_silent_origin_is_given_up_on(world, apex_of, monkeypatch):
    world.configure("environment", patience_seconds=1)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file:git")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        world.configure("projects.pytorch", origin=f"git://127.0.0.1:{silent.getsockname()[1]}/pytorch")
        problem = apex_of()
    dead_hosts.forget()
    assert problem.exit_code == 4
    assert "release/2.9" in problem.cause and "no answer" in problem.cause and "insteadOf" in problem.hint


@pytest.fixture
def silent_host(monkeypatch):
    """A port that never answers, and a count of who has called it."""
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file:git")

    def calls():
        count = 0
        with contextlib.suppress(BlockingIOError):
            while True:
                server.accept()[0].close()
                count += 1
        return count

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"127.0.0.1:{server.getsockname()[1]}", calls
    dead_hosts.forget()


@pytest.mark.slow
def test_a_silent_index_is_waited_for_once_and_not_for_each_family(world, lock, silent_host):
    host, calls = silent_host
    world.configure("indexes.per-family", url=f"http://{host}/{{family}}/")
    world.configure("environment", patience_seconds=1)
    locked = lock(RELEASE, OTHER_FAMILY)
    assert "gfx950-dcgpu/torch/: no answer in 1 s" in locked.problem_of(OTHER_FAMILY).cause
    assert "patience_seconds" in locked.problem_of(OTHER_FAMILY).hint
    assert (locked.problem_of(OTHER_FAMILY).exit_code, calls()) == (4, 1)


@pytest.mark.slow
def test_a_silent_origin_is_waited_for_once_and_not_for_each_cell(tmp_path, silent_host):
    host, calls = silent_host
    for name in ("apex", "apex", "vision"):
        with pytest.raises(UpstreamError, match="no answer"):
            GitCache(tmp_path, 1).whole(f"git://{host}/{name}").read("a" * 40, "setup.py", "a file")
    assert calls() == 1


def test_one_silent_page_does_not_condemn_a_host_that_has_answered():
    dead_hosts.note("https://index.invalid/a/", answered=True)
    dead_hosts.note("https://index.invalid/b/", answered=False)
    assert [dead_hosts.is_silent(f"https://index.invalid/{page}/") for page in "abc"] == [False, True, False]
    dead_hosts.forget()


def test_one_run_sees_one_commit_and_one_torch(world, lock):
    planner = Planner(Flags(), world.home)
    before = planner.lock([RELEASE])
    world.push({"new": "1"})
    world.index.add_torch("2.9.2")
    sibling = Cell("3.14", "release/2.9", "gfx94X-dcgpu")
    after = planner.lock([sibling])
    assert after.sources_of(sibling) == before.sources_of(RELEASE)
    assert after.packages_of(sibling).torch == "2.9.1+rocm7.2.4"


def test_the_newest_rocm_torch_of_the_branch_is_pinned_with_hashes(world, lock):
    for rocm in ("7.15.0a20260728", "10.1.0a20260807"):
        world.index.add_torch(rocm=rocm)
        world.index.add_rocm(rocm)
    world.index.add_torch("2.10.0")
    world.index.add("torch", "2.9.9+cu130")
    world.index.add_tools("81.0rc1")
    packages = lock().packages_of(RELEASE)
    assert (packages.torch, packages.rocm) == ("2.9.1+rocm10.1.0a20260807", "10.1.0a20260807")
    assert pinned_version(packages.pins, "build-tools") == "80.0"
    assert all("--hash=sha256:" in pin for pin in packages.pins)


def test_the_lock_keeps_the_addresses_of_torchs_files_unless_they_are_signed(world, lock):
    links = lock().packages_of(RELEASE).links
    assert set(links) == {"torch", "rocm", "rocm-sdk-core", "rocm-sdk-devel"}
    assert links["torch"] == next(world.index.folder.glob("torch/*.whl")).as_uri()
    page = world.index.folder / "torch/index.html"
    page.write_text(page.read_text().replace("#", "?signature=secret#"))
    assert lock().packages_of(RELEASE).links == {}


def test_on_a_multi_arch_index_one_late_family_holds_back_no_other(world, lock):
    world.configure(("torch", "release/2.9"), index="multi-arch")
    world.index.add_torch(chips=["gfx942", "gfx950"])
    world.index.add("amd-torch-device-gfx942", "2.9.1+rocm7.2.4")
    locked = lock(RELEASE, OTHER_FAMILY)
    assert pinned_version(locked.packages_of(RELEASE).pins, "amd-torch-device-gfx942")
    assert "amd-torch-device-gfx950" in locked.problem_of(OTHER_FAMILY).cause


@pytest.mark.slow
def test_a_private_bucket_index_works_and_its_password_is_not_stored(world, lock):
    class Bucket(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] != "Basic bWU6czNjcmV0":
                return self.send_error(401)
            return super().send_head() if "build-tools" not in self.path else self.send_error(403)

    Index(world.root / "default-index").add_tools()
    handler = functools.partial(Bucket, directory=world.root / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        world.configure("indexes.per-family", url=f"http://me:s3cret@127.0.0.1:{server.server_port}/{{family}}/")
        locked = lock()
        world.run("hipify", env={"APEX_WHEELS_CACHE": world.root / "cache"})
        server.shutdown()
    assert locked.packages_of(RELEASE).rocm == "7.2.4"
    assert b"s3cret" not in locked.to_bytes()
    assert not any(b"s3cret" in path.read_bytes() for path in (world.home / ".work").rglob("*") if path.is_file())


def test_a_lock_opens_as_it_was_written_and_a_newer_one_is_refused(world, lock):
    locked, path = lock(), world.home / "lock.json"
    path.write_bytes(b"\xef\xbb\xbf" + locked.to_bytes().replace(b"\n", b"\r\n"))
    assert read_lock(path) == locked
    path.write_text(json.dumps(json.loads(locked.to_bytes()) | {"schema_version": 3}))
    with pytest.raises(NewerFormat, match="schema_version 3"):
        Lock.read(path)
