"""A result folder, both indexes, a repair and the exit code all say the same of a wheel, and nothing is forgotten."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import Check, Gpu, SmokeRecord
from apex_wheels.records.verdicts import Verdicts
from tests.publish.test_directory import fail_once
from tests.support.sites import FAMILY, INDEX, STAGING, Desk

SANITIZER = "env LICENSE_KEY=s3cret tool"


def run_on_gpu(desk, outcome="passed", arch="gfx942", checks=("sums",), more=(), **fields):
    (folder,) = desk.dist.iterdir()
    manifest = Manifest.read(folder / "manifest.json")
    record = SmokeRecord(
        outcome=outcome,
        failure=None if outcome == "passed" else "launcher failed" if fields.get("under") else "check failed",
        reason="" if outcome == "passed" else f"`{SANITIZER}` found something",
        cell=manifest.cell,
        wheel=manifest.wheel.name,
        wheel_sha256=manifest.wheel.sha256,
        gpu=Gpu(name="A card", arch=arch, driver="6"),
        finished=datetime.now(UTC),
        checks=(*(Check(group="recipe", name=name, outcome=outcome, detail="s3cret") for name in checks), *more),
        asked=dict.fromkeys((f"recipe: {name}" for name in checks), "") | manifest.recipe.smoke.asked(None),
    )
    Verdicts(folder).save(record.changed(**fields))


def offered(site, index=INDEX):
    return [each.version for each in site.packages(index).values() if not each.is_yanked]


@pytest.fixture
def other(desk, site, tmp_path):
    return Desk(tmp_path / "other", site)


def test_a_yank_outlives_a_prune_and_a_lost_catalog(desk, site):
    desk.release(version="1.0+a"), desk.release(version="1.1+b")
    desk.dev("yank", "1.1+b")
    desk.dev("prune", "--older-than", 0, "--yes")
    site.remove(f"{INDEX}_catalog.json")
    desk.build(version="1.1+b")
    for flags in ([], ["--staging"]):
        assert "is yanked" in desk.dev("publish", *flags, code=3).err
    assert offered(site) == ["1.0+a"]
    desk.dev("yank", "1.1+b", "--undo")
    desk.dev("publish")
    assert max(offered(site)) == "1.1+b"


@pytest.mark.parametrize("flags", [[], ["--staging"]])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_released_wheel_that_fails_is_no_longer_offered(desk, site, flags, rebuilt):
    desk.release(version="1.0+a")
    wheel = desk.release(version="1.1+b")
    run_on_gpu(desk, "failed", under=SANITIZER)
    if rebuilt:
        desk.build("3.12", version="1.2+c", audit="failed", smoke=None)
    assert f"Would withdraw {INDEX}{wheel.name}" in desk.dev("publish", "--dry", *flags, code=3).out
    assert "1.1+b" in offered(site)
    assert desk.dev("publish", "--json", *flags, code=3).json["failed"] == [INDEX + wheel.name]
    assert offered(site) == ["1.0+a"] and "_tested-on" not in site.json_files()[wheel.name]
    assert not [key for key in site.snapshot() if b"s3cret" in (site.root / key).read_bytes()]
    desk.dev("verify-index")


@pytest.mark.parametrize("since", ["failed", "yanked"])
@pytest.mark.parametrize("killed_at", ["00000002.json", "_catalog.json", "apex/index.html"])
def test_a_repair_does_not_release_what_has_been_withdrawn_since_its_publisher_was_killed(
    desk, site, monkeypatch, since, killed_at
):
    wheel = desk.build()
    desk.dev("publish", "--staging")
    fail_once(monkeypatch, "put", killed_at)
    desk.dev("publish", code=1)
    if since == "failed":
        run_on_gpu(desk, "failed")
        desk.dev("publish", "--staging", code=3)
    else:
        desk.dev("yank", wheel.name, "--staging")
    desk.dev("verify-index", "--repair")
    assert offered(site) == offered(site, STAGING) == [] and not site.packages()
    desk.dev("verify-index")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["the catalogs", "the log", "one file of the log"])
def test_failures_and_taken_names_outlive_damage(desk, other, site, lost):
    other.build(version="1.2+c")
    desk.release(version="1.0+a"), desk.release(version="1.1+b")
    desk.dev("prune", "--older-than", 0, "--yes")
    desk.build(version="1.2+c", smoke="failed")
    desk.dev("publish", code=3)
    desk.release(version="1.1+b")
    if lost == "the log":
        shutil.rmtree(site.root / "_facts")
    elif lost == "one file of the log":
        site.put(f"_facts/{FAMILY}/00000004.json", b"{")
    for _ in range(2):  # each mends the other
        desk.dev("verify-index", "--repair")
        desk.dev("verify-index")
        site.put(f"{INDEX}_catalog.json", (site.root / INDEX / "_catalog.json").read_bytes()[:200])
    desk.dev("verify-index", "--repair")
    assert "failed its test" in other.dev("publish", code=3).err
    desk.build(version="1.0+a", payload=b"other")
    assert "is taken" in desk.dev("publish", code=3).err


@pytest.mark.parametrize("joined", ["in the index", "in one folder"])
@pytest.mark.parametrize(
    ("failure", "wrong_pass", "right_passes"),
    [
        ({"under": SANITIZER}, {}, [{"under": SANITIZER.replace("s3cret", "renewed")}, {}]),
        ({"under": SANITIZER}, {"under": "env"}, [{"under": SANITIZER}, {}]),
        ({"checks": ("sums", "ours")}, {}, [{"checks": ("sums", "ours")}]),
        ({"level": "deep"}, {}, [{"level": "deep"}]),
    ],
)
def test_only_a_pass_of_what_failed_lifts_a_failure(desk, other, site, joined, failure, wrong_pass, right_passes):
    desk.release()
    shutil.copytree(desk.dist, other.dist)
    run_on_gpu(desk, "failed", **failure)
    run_on_gpu(other, finished=datetime.now(UTC) + timedelta(hours=1))  # on a runner whose clock is fast
    if joined == "in the index":
        desk.dev("publish", "--staging", code=3)
    else:
        shutil.copytree(desk.dist, other.dist, dirs_exist_ok=True)
    other.dev("publish", code=3)
    for fields in (wrong_pass, {}):
        run_on_gpu(other, **fields)
    other.invoke("status", code=1)
    other.dev("publish", code=3)
    assert offered(site) == []
    for fields in right_passes:
        run_on_gpu(other, **fields)
    other.dev("publish", "--staging")
    assert len(offered(site)) == 1
    desk.dev("publish", code=3)  # it has not heard of the pass, and its old failure is no news
    assert len(offered(site)) == 1


@pytest.mark.parametrize("where", ["in the same folder", "on a later build"])
def test_a_pass_that_skipped_the_failed_check_does_not_lift_it(desk, other, site, where):
    def run(desk, outcome, on_two_gpus):
        outcomes = {"one GPU": "passed", "two GPUs": on_two_gpus, "large": "skipped"}
        run_on_gpu(desk, outcome, checks=(), more=[Check(group="adam", name=n, outcome=o) for n, o in outcomes.items()])

    desk.release()
    run(desk, "failed", "failed")
    desk.dev("publish", code=3)
    if where == "on a later build":
        (desk := other).build(smoke=None)
    run(desk, "passed", "skipped")
    assert "skips nothing that failed" in desk.dev("publish", code=3).err and not offered(site)
    run(desk, "passed", "passed")
    desk.dev("publish")
    assert offered(site)


def test_a_pass_on_another_chip_of_the_family_does_not_lift_a_failure(desk):
    desk.build(gfx="gfx110X-all", smoke=None)
    run_on_gpu(desk, "failed", arch="gfx1101")
    run_on_gpu(desk, arch="gfx1100")
    desk.dev("publish", code=3)
    run_on_gpu(desk, arch="gfx1101")
    desk.dev("publish")


def test_a_check_that_the_settings_have_gained_holds_the_wheel_back(desk):
    desk.build()
    desk.configure('[projects.apex.smoke.checks]\nours = "assert False"')
    assert "recipe: ours" in desk.dev("publish", code=3).err
    assert desk.invoke("status", "--json").json[0]["outcome"] == "not tested"
    assert "Untested: no GPU has run it yet" in desk.dev("publish", "--staging").out


def test_a_check_that_a_packaged_recipe_has_gained_holds_the_wheel_back(desk):
    manifest = Manifest.read(desk.build(project="torchvision").with_name("manifest.json"))
    desk.dev("publish", "--dry")
    desk.build(project="torchvision", record={"asked": manifest.recipe.smoke.asked(None)})
    assert "did not run these checks" in desk.dev("publish", code=3).err


def test_a_pass_with_known_faults_or_unchecked_ops_is_never_plainly_tested(desk, other, site):
    record = {"limits": {"adam: *": "Adam is wrong for empty tensors."}, "ops": {"mlp_cuda": "only loaded"}}
    wheel = desk.build(record=record, mends={"empty-tensors": "Empty tensors are skipped."})
    label = "Tested on AMD Instinct MI300X (gfx942), with 1 known fault; only loaded: mlp_cuda"
    assert "with 1 known fault; only loaded: mlp_cuda" in desk.invoke("status").out
    said = desk.dev("publish").out
    assert label in said and "Adam is wrong" in said and "empty-tensors" in said
    other.build(record={"ops": record["ops"]})  # a colleague's test does not look for that fault
    assert label in other.dev("publish").out
    site.remove(f"{INDEX}_catalog.json")
    desk.dev("verify-index", "--repair")
    public = site.json_files()[wheel.name]
    assert (public["_verdict"], public["_mends"]) == (label, {"empty-tensors": "Empty tensors are skipped."})
    assert label in (site.root / INDEX / "apex/index.html").read_text()


def test_deleting_an_index_by_hand_brings_no_link_back(desk, site):
    desk.release(version="1.0+a")
    shutil.rmtree(site.root / "v2")
    wheel = desk.release(version="1.1+b")
    assert list(site.packages()) == [wheel.name]
    assert desk.release(version="1.0+a").name in site.packages()
    desk.dev("verify-index")
