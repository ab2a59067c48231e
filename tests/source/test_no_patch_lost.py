"""A patch is applied where it was meant to be, or the build stops; and saving loses none."""

import re
import subprocess

import pytest

from tests.source.test_trees import patch_text
from tests.support.extension import FILES
from tests.support.world import commit, git, write_files

BODY = "    a = load()\n    b = scale(a)\n    c = shift(b)\n{}    d = clip(c)\n    e = cast(d)\n    return e\n"
FIXED, UNFIXED = BODY.format("    sync()\n"), BODY.format("")
EDITED = UNFIXED.replace("clip(c)", "clip(c, 1)")


def lookalikes(forward, backward, head=""):
    return {"ops.py": f"{head}class Op:\n  def forward():\n{forward}\n\n  def backward():\n{backward}\n\nend = 1\n"}


def patch_for_backward(world, forward, with_blobs=True):
    base = world.push(lookalikes(forward, UNFIXED))
    commit(world.apex, lookalikes(forward, FIXED), "Synchronize")
    data = subprocess.check_output(["git", "format-patch", "--stdout", "-1"], cwd=world.apex)
    data = data if with_blobs else re.sub(rb"(?m)^index .*\n", b"", data)
    git(world.apex, "reset", "-q", "--hard", base)
    write_files(world.home, {"patches/apex/1.patch": data})


@pytest.mark.parametrize(
    ("forward", "upstream"),
    [
        (FIXED, lookalikes(FIXED, EDITED)),
        (FIXED, lookalikes(FIXED, "    return rewritten()\n")),
        (FIXED, lookalikes(FIXED, EDITED, head="#\n" * 10)),  # the lookalike now stands at the patch's own line
        (UNFIXED, lookalikes(UNFIXED, EDITED)),  # git would patch forward()
        (UNFIXED, lookalikes(UNFIXED, UNFIXED, head="#\n" * 8)),  # and here, as it is nearer
    ],
)
def test_a_lookalike_is_not_taken_for_the_patched_function(world, call, forward, upstream):
    patch_for_backward(world, forward)
    world.push(upstream)
    assert "1.patch conflicts:\n  ops.py, hunk 1" in call("check-patches", code=1)


@pytest.mark.parametrize(
    ("forward", "backward", "name", "with_blobs"),
    [
        (UNFIXED, UNFIXED, "backward", True),
        (UNFIXED, UNFIXED, "backward", False),
        (UNFIXED, UNFIXED, "renamed", True),
        (UNFIXED, EDITED, "backward", False),
        (UNFIXED, "    return rewritten()\n", "backward", True),
        (FIXED, "    return rewritten()\n", "backward", True),
    ],
)
def test_a_lookalike_at_the_patchs_own_line_is_left_alone(world, call, forward, backward, name, with_blobs):
    patch_for_backward(world, forward, with_blobs)
    shift = "#\n" * (forward.count("\n") + 3)
    world.push({"ops.py": lookalikes(forward, backward, head=shift)["ops.py"].replace("backward", name)})
    assert "1.patch conflicts:\n  ops.py, hunk 1" in call("check-patches", code=1)


def test_without_history_the_heading_tells_lookalikes_apart(world, call):
    text = f"def forward():\n{UNFIXED}\ndef backward():\n{UNFIXED}"
    lines = "".join(("+" if "sync" in line else " ") + line for line in FIXED.splitlines(keepends=True))
    patch = f"--- a/ops.py\n+++ b/ops.py\n@@ -10,6 +10,7 @@ def backward():\n{lines}"
    write_files(world.home, {"patches/tiny_ext/1.patch": patch})
    world.configure("projects.tiny_ext", distribution="tiny-ext", origin=str(world.home / "tiny"), pin="folder")
    for head, code in (("", 0), ("#\n" * 8, 1)):
        write_files(world.home / "tiny", FILES | {"ops.py": f"{head}{text}\nend = 1\n"})
        call("check-patches", "--project", "tiny_ext", code=code)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "upstream", "outcome"),
    [
        (FIXED, lookalikes(FIXED, FIXED), "already merged"),
        (UNFIXED, lookalikes(UNFIXED, FIXED), "already merged"),
        (FIXED, lookalikes(FIXED, FIXED, head="#\n"), "already merged"),
        (FIXED, lookalikes(FIXED, UNFIXED, head="#\n"), "applied"),
        (UNFIXED, lookalikes(UNFIXED, UNFIXED), "applied"),
        (UNFIXED, {"ops.py": lookalikes(UNFIXED, UNFIXED)["ops.py"].replace("Op", "Renamed")}, "applied"),
    ],
)
def test_what_is_certain_goes_on(world, call, forward, upstream, outcome):
    patch_for_backward(world, forward)
    world.push(upstream)
    assert call.json("patch")["apex"]["patches"][0]["outcome"] == outcome
    assert f"backward():\n{FIXED}" in (world.tree / "ops.py").read_text()


@pytest.mark.parametrize(
    "name",
    [
        *(f"{folder}/1.patch" for folder in ("release2.9", "apex-release2.9.1", "apex-relase2.9", "Apex", "mine", ".")),
        *(f"apex/{name}" for name in ("release2.9/1.patch", "1.patch.txt", "1.eml", "fix")),
    ],
)
def test_a_patch_that_no_series_takes_is_an_error(world, call, name):
    write_files(world.home / "patches", {name: patch_text((3, "line 3", "three"))})
    assert "would never be applied" in call("check-patches", code=2)


def test_patches_for_other_builds_and_backups_are_no_strays(world, call):
    names = ("apex-nightly/1.patch", "torchvision/1.patch", "later/1.patch", "apex/1.patch~", "README.md")
    files = dict.fromkeys(names, patch_text((3, "line 3", "three"))) | {"later/series.toml": "optional = true"}
    write_files(world.home / "patches", files)
    assert "0 patches applied" in call("check-patches")


def test_the_hint_for_another_tools_patches_names_a_file_that_helps(world, call):
    write_files(world.home / "patches", {"left-pad+1.0.patch": patch_text((3, "line 3", "three"))})
    assert f"put `optional = true` in {world.home}/patches/series.toml" in call("check-patches", code=2)
    write_files(world.home / "patches", {"series.toml": "optional = true"})
    assert "0 patches applied" in call("check-patches")


def test_a_folder_does_not_hide_a_packaged_series_by_accident(world, call):
    world.configure("projects.apex", series=["apex-2021"])
    write_files(world.home, {"patches/apex-2021/mine.patch": patch_text((3, "line 3", "three"))})
    assert "would then not be applied" in call("check-patches", code=2)
    write_files(world.home, {"patches/apex-2021/series.toml": ""})
    assert "1 patches applied" in call("check-patches")


def test_lines_that_git_would_drop_from_an_edited_patch_are_refused(world, call):
    write_files(world.home, {"patches/apex/1.patch": patch_text((3, "line 3", "three")) + "+one more\n"})
    assert "git would drop them" in call("check-patches", code=2)


@pytest.mark.slow
def test_a_prepared_tree_gets_a_new_patch_and_is_refused_with_a_changed_one(world, call, lock):
    write_files(world.home, {"patches/apex/1.patch": patch_text((3, "line 3", "three"))})
    call("patch")
    write_files(world.home, {"patches/apex/2.patch": patch_text((9, "line 9", "nine"))})
    (sources,) = lock(packages=False, source_dir=str(world.tree)).sources.values()
    assert [patch.name for patch in sources.patches["apex"]] == ["2.patch"]
    write_files(world.home, {"patches/apex/1.patch": patch_text((3, "line 3", "THREE"))})
    (sources,) = lock(packages=False, source_dir=str(world.tree)).sources.values()
    assert "have changed since" in sources.problem.cause


def test_a_replay_says_which_patches_it_goes_without(world, call):
    call("lock")
    write_files(world.home, {"patches/apex/1.patch": patch_text((3, "line 3", "three"))})
    assert "0 patches; without today's apex/1.patch" in call("patch", env={"APEX_WHEELS_LOCK": ".work/lock.json"})


@pytest.fixture
def second(world, call):
    """The file of the second of two patches. In the tree, the first one's commit has been amended."""
    files = {f"{n}.patch": patch_text((9 * n, f"line {9 * n}", f"new {n}"), subject=f"Patch {n}") for n in (1, 2)}
    write_files(world.home / "patches/apex", files)
    call("patch")
    later = git(world.tree, "rev-parse", "HEAD")
    git(world.tree, "reset", "-q", "--hard", "HEAD~")
    write_files(world.tree, {"notes.txt": "one more\n" + (world.tree / "notes.txt").read_text()})
    git(world.tree, "commit", "-qa", "--amend", "--no-edit")
    git(world.tree, "cherry-pick", later)
    return world.home / "patches/apex/2.patch"


@pytest.mark.slow
@pytest.mark.parametrize("change", [("new 2", "newer 2"), ("Patch 2", "Reworded"), None])
def test_saving_keeps_what_happened_to_another_patch_on_the_disk(world, call, second, change):
    text = second.read_text().replace(*change) if change else None
    second.write_text(text) if text else second.unlink()
    assert call.json("save-patches")["written"] == [str(second.with_name("1.patch"))]
    assert (second.read_text() if second.exists() else None) == text
    call("patch")
    notes = (world.tree / "notes.txt").read_text()
    assert notes.startswith("one more") and ("new 2" in notes) == (change == ("Patch 2", "Reworded"))


@pytest.mark.slow
def test_a_patch_that_changed_on_both_sides_is_not_overwritten(world, call, second):
    second.write_text(second.read_text().replace("new 2", "on the disk"))
    write_files(world.tree, {"mine.txt": "in the tree"})
    git(world.tree, "add", "-A"), git(world.tree, "commit", "-q", "--amend", "--no-edit")
    before = {path: path.read_bytes() for path in second.parent.iterdir()}
    assert "have each changed" in call("save-patches", code=3)
    assert {path: path.read_bytes() for path in second.parent.iterdir()} == before


def test_the_patch_of_a_dropped_commit_is_kept_aside(world, call, second):
    text = second.read_text()
    git(world.tree, "reset", "-q", "--hard", "HEAD~")
    assert f"Deleted {second}" in call("save-patches")
    assert text in [path.read_text() for path in (world.tree / ".git/replaced-patches").iterdir()]


@pytest.mark.slow
def test_the_saved_patches_of_a_project_without_a_recipe_stop_no_other_project(world, call):
    commit(world.root / "tiny", FILES)
    call("patch", "--project", world.root / "tiny")
    commit(world.tree.with_name("tiny_ext-release2.9"), {"mine.txt": "mine"})
    call("save-patches", "--project", "tiny_ext")
    assert "0 patches applied" in call("check-patches")
    assert "1 patches applied" in call("check-patches", "--project", world.root / "tiny")
