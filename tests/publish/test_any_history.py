"""Whatever two work folders do to one channel, users get what was published last and passed, and never what failed.

The model knows nothing of the product's facts: it reads exit codes and pages. `PUBLISH_HISTORIES=300` runs it for long.
"""

import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from packaging.version import Version

from apex_wheels.publish.directory import DirectoryStore
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import Gpu, SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from tests.support.sites import INDEX, STAGING, Desk, FolderSite, get

HISTORIES = int(os.environ.get("PUBLISH_HISTORIES", "5"))
# As with real digests, the order of the versions says nothing of the order of the builds. The last has a newer torch.
TORCH_OF = dict.fromkeys(["1.9+hb", "1.9+ha", "1.10+hc"], "2.9.1+rocm7.2.4") | {"1.8+hd": "2.9.2+rocm7.2.4"}
desks, versions = st.sampled_from([0, 1]), st.sampled_from(list(TORCH_OF))
indexes = st.sampled_from([INDEX, INDEX, STAGING])
outcomes = st.sampled_from(["passes", "passes", "passes", "fails", "fails under a sanitizer"])


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(writes):
    real, left = DirectoryStore.put, iter(range(writes))

    def put(*arguments):
        if next(left, None) is None:
            raise Killed
        return real(*arguments)

    with mock.patch.object(DirectoryStore, "put", put), contextlib.suppress(Killed):
        yield


@dataclass
class Failure:
    desk: int
    version: str
    by_sanitizer: bool
    published: bool = False
    passed_since: bool = False  # so it may have been lifted


class Channel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.site = FolderSite(self.folder / "index")
        self.desks = [Desk(self.folder / name, self.site) for name in ("one", "two")]
        self.built = {}  # by desk: its wheel
        self.passed, self.failures, self.yanked = set(), [], set()
        self.published = {INDEX: [], STAGING: []}  # in order: the version, and whether its publisher ended well

    def teardown(self):
        shutil.rmtree(self.folder)

    def run(self, desk, *words):
        return self.desks[desk].dev(*words, code=None)

    def version_at(self, desk):
        return self.built[desk].name.split("-")[1]

    @initialize(version=versions)
    def start(self, version):
        self.release(0, version, INDEX)
        self.build(1, version)

    @rule(desk=desks, version=versions)
    def build(self, desk, version):
        Verdicts(self.desks[desk].dist / "3.12-release2.9-gfx94X-dcgpu").keep_latest()
        self.built[desk] = self.desks[desk].build(version=version, smoke=None, packages={"torch": TORCH_OF[version]})

    @rule(desk=desks, outcome=outcomes)
    def test(self, desk, outcome):
        folder, version = self.built[desk].parent, self.version_at(desk)
        manifest = Manifest.read(folder / "manifest.json")
        record = SmokeRecord(
            outcome="passed" if outcome == "passes" else "failed",
            failure={"passes": None, "fails": "check failed"}.get(outcome, "launcher failed"),
            under="sanitizer" if "sanitizer" in outcome else None,
            cell=manifest.cell,
            wheel=manifest.wheel.name,
            wheel_sha256=manifest.wheel.sha256,
            gpu=Gpu(name="MI300X", arch="gfx942", driver="6"),
            finished=datetime.now(UTC),
            asked=manifest.recipe.smoke.asked(None),
        )
        Verdicts(folder).save(record)
        if outcome != "passes":
            self.failures.append(Failure(desk, version, by_sanitizer=record.under is not None))
            return
        self.passed.add((desk, version))
        for failure in self.failures:
            failure.passed_since |= failure.version == version and not failure.by_sanitizer

    @rule(desk=desks, index=indexes)
    def publish(self, desk, index):
        version = self.version_at(desk)
        outcome = self.run(desk, "publish", *(["--staging"] if index == STAGING else []))
        assert outcome.code in (0, 3), outcome.err
        for failure in self.failures:
            failure.published |= failure.desk == desk
        has_passed = index == STAGING or (desk, version) in self.passed
        if outcome.code == 3:
            assert not has_passed or not self.is_surely_good(version), outcome.err
            return
        assert has_passed and not self.is_surely_bad(version)
        self.desks[desk].invoke("status")
        self.published[index].append((version, True))
        gets = self.what_users_get(index)
        if gets != {version}:
            assert all(TORCH_OF[other] > TORCH_OF[version] for other in gets) and gets, (version, gets)
            assert "older ROCm or torch" in outcome.err

    @rule(desk=desks, version=versions, index=indexes)
    def release(self, desk, version, index):
        self.build(desk, version)
        self.test(desk, "passes")
        self.publish(desk, index)

    @rule(desk=desks, outcome=outcomes, index=indexes)
    def test_and_publish(self, desk, outcome, index):
        self.test(desk, outcome)
        self.publish(desk, index)

    @rule(desk=desks, version=versions, index=indexes, writes=st.integers(0, 10))
    def publish_and_be_killed(self, desk, version, index, writes):
        self.build(desk, version)
        self.test(desk, "passes")
        with killed_after(writes):
            self.run(desk, "publish", *(["--staging"] if index == STAGING else []))
        self.published[index].append((version, False))

    @rule(desk=desks, version=versions, undo=st.sampled_from([False, False, True]))
    def yank(self, desk, version, undo):
        outcome = self.run(desk, "yank", f"apex=={version}", *(["--undo"] if undo else []))
        assert outcome.code == 0 or "No listed wheel matches" in outcome.err, outcome.err
        if outcome.code == 0:
            self.yanked = self.yanked - {version} if undo else self.yanked | {version}

    @rule(desk=desks)
    def prune(self, desk):
        outcome = self.run(desk, "prune", "--older-than", 0, "--yes")
        assert outcome.code == 0, outcome.err
        for index, version in re.findall(r"delete (\S+/)apex-([^-]+)-", outcome.out):
            before = self.may_get(index)
            assert before != {version}
            self.published[index] = [each for each in self.published[index] if each[0] != version]

    @rule(desk=desks, damage=st.sampled_from([None, "cut short", "deleted"]), index=indexes)
    def repair(self, desk, damage, index):
        catalog = self.site.root / index / "_catalog.json"
        if damage and catalog.exists():
            catalog.unlink() if damage == "deleted" else catalog.write_bytes(catalog.read_bytes()[:100])
        for words in (["--repair"], []):
            outcome = self.run(desk, "verify-index", *words)
            assert outcome.code == 0, outcome.out + outcome.err
        assert all(len(self.what_users_get(each)) == 1 for each in self.published)

    def is_surely_bad(self, version):
        standing = (each for each in self.failures if each.published and not each.passed_since)
        return version in self.yanked or any(each.version == version for each in standing)

    def is_surely_good(self, version):
        return version not in self.yanked and all(each.version != version for each in self.failures)

    def may_get(self, index):
        """The last publish for the newest torch. A killed one, or a failure that may be lifted, leaves it open."""
        possible = set()
        best_last = sorted(self.published[index], key=lambda each: TORCH_OF[each[0]])
        for version, ended_well in reversed(best_last):
            if not self.is_surely_bad(version):
                possible.add(version)
                if ended_well and self.is_surely_good(version):
                    return possible
        return possible | {None}

    def offered(self, index):
        return {package.version for package in self.site.packages(index).values() if not package.is_yanked}

    def what_users_get(self, index):
        """By each way of installing: the HTML page, the JSON page and the requirements file."""
        in_json = {name.split("-")[1] for name, file in self.site.json_files(index).items() if not file["yanked"]}
        found = {max(each, key=Version, default=None) for each in (self.offered(index), in_json)}
        if index == INDEX:  # staging's file falls back on released wheels
            text = unquote((get(f"{self.site.url}{index}apex-release2.9.txt") or b"").decode())
            found.add(next(iter(re.findall(r"/apex-([^-]+)-cp312", text)), None))
        return found

    @invariant()
    def users_get_the_last_good_publish(self):
        for index in self.published:
            assert not [version for version in self.offered(index) if self.is_surely_bad(version)]
            assert self.what_users_get(index) <= self.may_get(index)
            self.site.assert_no_link_dangles(index)
        assert self.offered(INDEX) <= {version for _, version in self.passed}


@pytest.mark.slow
def test_rules_hold_after_every_step():
    chosen = settings(
        max_examples=HISTORIES,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # to shrink a history takes many minutes, and 25 steps can be read
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(18)(Channel), settings=chosen)
