"""checkout, patch, hipify and save-patches, on real git repositories."""

import invoke
import pytest

from apex_wheels.cli.tasks import trees
from apex_wheels.plan.config import load_config
from apex_wheels.plan.folder import snapshot
from apex_wheels.plan.series import read_patches
from apex_wheels.records.tree_state import TreeState
from apex_wheels.system.errors import UsageError
from apex_wheels.system.git_cache import GitCache
from tests.support.world import APEX_FILES, commit, git, write_files

NOTES = APEX_FILES["notes.txt"]


def patch_text(*changes, subject="Change the notes"):
    """A mail-style patch with one hunk for each (line number, old text, new text)."""
    hunks = "".join(
        f"@@ -{n - 1},3 +{n - 1},3 @@\n line {n - 1}\n-{old}\n+{new}\n line {n + 1}\n" for n, old, new in changes
    )
    return (
        f"From: Someone <someone@invalid>\nSubject: [PATCH] {subject}\n\n---\n--- a/notes.txt\n+++ b/notes.txt\n{hunks}"
    )


@pytest.fixture
def task(world, monkeypatch, capsys):
    """Run a task in this process; returns its exit code and all it said."""
    monkeypatch.chdir(world.home)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)

    def run(name, code=0, **flags):
        ending = invoke.Exit(code=0)
        try:
            getattr(trees, name)(invoke.Context(), **flags)
        except invoke.Exit as exit:
            ending = exit
        said = "".join(capsys.readouterr()) + (ending.message or "")
        assert ending.code == code, said
        return said

    return run


def subjects(world):
    return git(world.tree, "log", "--reverse", "--format=%s").splitlines()


@pytest.mark.slow
def test_checkout_needs_no_index_and_prints_its_json(world):
    world.configure("indexes.per-family", url=(world.root / "nowhere").as_uri())
    found = world.json("checkout", "--torch", "2.9")
    assert found["pytorch"]["commit"] == git(world.pytorch, "rev-parse", "HEAD")
    assert (
        found["apex"]["commit"]
        == git(found["apex"]["path"], "rev-parse", "HEAD")
        == git(world.apex, "rev-parse", "HEAD")
    )


@pytest.mark.slow
def test_applied_merged_and_conflicting_are_told_apart(world, task):
    world.push({"notes.txt": "moved down\n" * 5 + NOTES.replace("line 10\n", "ten, twice\n")})
    patches = world.home / "patches"
    write_files(
        patches,
        {
            "apex/9-shifted.patch": "\ufeff"
            + patch_text((3, "line 3", "three"), subject="Shifted\n\nWhy\0").replace("\n", "\r\n"),
            "apex/10-merged.patch": patch_text((10, "line 10", "ten"), subject="Merged"),
            "apex/11-merged-on-top.patch": patch_text((10, "ten", "ten, twice"), subject="Merged too"),
            "apex-release2.9/1-conflict.patch": patch_text((20, "line 20", "fine"), (30, "not there", "x")),
            "apex-nightly/1-other-branch.patch": patch_text((35, "not there", "x")),
        },
    )
    for _ in range(2):
        assert "apex-release2.9/1-conflict.patch conflicts:\n  notes.txt, hunk 2\nNo patch" in task("patch", code=1)
        assert subjects(world) == ["Start", "Change"]
        assert git(world.tree, "status", "--porcelain", "--ignored") == ""
    (patches / "apex-release2.9" / "1-conflict.patch").unlink()
    assert "1 patches applied; already merged upstream: apex/10-merged.patch, apex/11-merged-on-top.patch" in task(
        "patch"
    )
    assert git(world.tree, "log", "-1", "--format=%s by %an") == "Shifted by Someone"
    assert "line 2\nthree\n" in (world.tree / "notes.txt").read_text()


@pytest.mark.slow
def test_the_2021_series_is_no_default_and_fits_no_other_tree(world, task):
    assert "0 patches applied" in task("patch")
    world.configure("projects.apex", series=["apex-2021"])
    assert "apex-2021 is for another source tree" in task("patch", code=1)


@pytest.mark.slow
def test_hipify_is_a_commit_apart_and_reports_leftovers(world, task):
    world.push(
        {"csrc/norm.cu": "// cudaMadeUpCall\nint x = cudaMalloc();\nint y = cudaMadeUpCall();\n", ".gitignore": "*.hip"}
    )
    write_files(world.home, {"patches/apex/1.patch": patch_text((3, "line 3", "three"))})
    said = task("hipify")
    assert "converted csrc/norm.cu -> csrc/norm.hip" in said
    assert [line for line in said.splitlines() if line.startswith("left over")] == [
        "left over csrc/norm.cu:3: cudaMadeUpCall"
    ]
    assert git(world.tree, "show", "--name-only", "--format=").split() == ["csrc/adam.hip", "csrc/norm.hip"]
    assert subjects(world)[-2] == "Change the notes"
    commit(world.tree, {"csrc/norm.hip": "edited"}, "Edit generated code")
    assert "csrc/norm.hip, which hipify would overwrite" in task("save_patches", code=3)
    git(world.tree, "reset", "-q", "--hard", "HEAD~")
    write_files(world.tree, {"notes.txt": "meant for the last patch"})
    git(world.tree, "commit", "-qa", "--amend", "--no-edit")
    assert "hipify's commit" in task("save_patches", code=3)
    git(world.tree, "reset", "-q", "--soft", "HEAD@{1}")
    git(world.tree, "commit", "-q", "--fixup", "HEAD~")
    git(world.tree, "-c", "sequence.editor=true", "rebase", "-qi", "--autosquash", "HEAD~3")
    task("save_patches")
    assert "+meant for the last patch" in (world.home / "patches/apex/1.patch").read_text()


@pytest.mark.slow
def test_save_patches_closes_the_loop(world, task):
    first, second = (
        patch_text((3, "line 3", "three"), subject="First"),
        patch_text((9, "line 9", "nine"), subject="Second"),
    )
    write_files(world.home, {"patches/apex/0001-a.patch": first, "patches/apex/0002-b.patch": second})
    task("patch")
    write_files(world.tree, {"notes.txt": (world.tree / "notes.txt").read_text().replace("nine", "NINE")})
    assert "uncommitted" in task("save_patches", code=3)
    git(world.tree, "commit", "-qa", "--amend", "--no-edit")
    commit(world.tree, {"dos.txt": "a\r\nb\r\n", "blob": bytes(range(256))}, "Añadir files")
    wanted = git(world.tree, "rev-parse", "HEAD^{tree}")
    task("save_patches")
    assert (world.home / "patches/apex/0001-a.patch").read_text() == first
    assert [path.parent.name for path in sorted(world.home.glob("patches/*/*"))] == ["apex", "apex", "apex-release2.9"]
    assert "No patch has changed" in task("save_patches")

    world.tree.rename(world.root / "old tree")
    task("patch")
    assert git(world.tree, "rev-parse", "HEAD^{tree}") == wanted
    assert subjects(world)[1:] == ["First", "Second", "Añadir files"]
    git(world.tree, "reset", "-q", "--hard", "HEAD~2")
    task("save_patches")
    assert [path.name for path in world.home.glob("patches/*/*")] == ["0001-a.patch"]


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["changed", "untracked", "committed"])
def test_a_persons_edits_are_never_lost(world, task, edit):
    task("checkout")
    name = "notes.txt" if edit == "changed" else "mine.txt"
    (commit if edit == "committed" else write_files)(world.tree, {name: "mine"})
    task("checkout")
    world.push({"new": "1"})
    assert "left as it is" in task("checkout", code=3)
    assert (world.tree / name).read_text() == "mine"


@pytest.mark.slow
def test_a_clean_tree_follows_upstream_and_keeps_the_persons_branches(world, task):
    task("checkout")
    mine = commit(world.tree, {"mine.txt": "mine"}, branch="experiment")
    git(world.tree, "checkout", "-q", "apex-wheels")
    newer = world.push({"new": "1"})
    task("checkout")
    assert git(world.tree, "rev-parse", "HEAD", "experiment").split() == [newer, mine]


def test_an_update_that_was_killed_half_way_is_finished(world, task):
    task("checkout")
    TreeState.of(world.tree).changed(moving=True).write(TreeState.path(world.tree))
    write_files(world.tree, {"notes.txt": "half switched, or edited since", ".git/index.lock": ""})
    task("checkout")
    assert (world.tree / "notes.txt").read_text() == NOTES
    assert git(world.tree, "show", "stash:notes.txt") == "half switched, or edited since"


@pytest.mark.parametrize("stop", ["rebase", "detached"])
def test_saving_half_way_through_the_series_deletes_no_patch(world, task, stop):
    files = {f"patches/apex/{n}.patch": patch_text((n, f"line {n}", "new"), subject=f"Line {n}") for n in (3, 9)}
    write_files(world.home, files)
    task("patch")
    if stop == "rebase":
        git(world.tree, "-c", "sequence.editor=sed -i 1s/pick/edit/", "rebase", "-qi", "HEAD~2")
    else:
        git(world.tree, "checkout", "-q", "HEAD~")
    assert "on no branch" in task("save_patches", code=3)
    assert all((world.home / name).exists() for name in files)


@pytest.mark.slow
def test_a_tree_saved_from_the_persons_own_branch_follows_upstream_again(world, task):
    task("checkout")
    commit(world.tree, {"mine.txt": "mine"}, "Mine", branch="my-fix")
    git(world.tree, "config", "format.subjectPrefix", "RFC")
    task("save_patches")
    world.push({"new": "1"})
    task("patch")
    assert subjects(world) == ["Start", "Change", "Mine"]


@pytest.mark.slow
def test_a_commit_made_after_a_killed_update_is_not_lost(world, task):
    task("checkout")
    TreeState.of(world.tree).changed(moving=True).write(TreeState.path(world.tree))
    mine = commit(world.tree, {"mine.txt": "mine"})
    assert "left as it is" in task("checkout", code=3)
    assert git(world.tree, "rev-parse", "HEAD") == mine


def test_a_patch_that_would_be_misread_is_refused(tmp_path):
    recipe, series = load_config(tmp_path).projects["apex"], tmp_path / "patches" / "apex"
    new_file = "diff --git csrc/x.h csrc/x.h\nnew file mode 100644\n--- /dev/null\n+++ csrc/x.h\n@@ -0,0 +1 @@\n+x\n"
    write_files(series, {"4.patch": new_file})
    with pytest.raises(UsageError, match="without a/ and b/"):
        read_patches(tmp_path, "apex", recipe, "release/2.9")


@pytest.mark.parametrize("kind", ["checkout", "committed", "plain folder"])
def test_what_an_earlier_build_left_in_a_users_folder_stays_out(tmp_path, kind):
    folder, cache = tmp_path / "apex", GitCache(tmp_path / "cache", 20)
    sources = {"setup.py": "", "apex/build/__init__.py": ""}
    stale = dict.fromkeys(["build/lib.linux-x86_64-cpython-312/old.so", "build/temp.linux-x86_64/old.o"], "")
    if kind != "plain folder":
        commit(folder, sources | (stale if kind == "committed" else {}))
    write_files(folder, sources | stale | dict.fromkeys(["apex/amp_C.so", "apex.egg-info/SOURCES.txt", "dist/x"], ""))
    source = snapshot(folder, cache)
    stored = git(cache.whole(str(folder)).path, "ls-tree", "-r", "--name-only", source.tree)
    assert set(stored.split()) == set(sources)
    assert source.dirty == (kind != "checkout")


def test_a_link_that_apexs_setup_replaced_with_a_copy_is_a_link_again(tmp_path):
    folder = tmp_path / "apex"
    (folder / "apex").mkdir(parents=True)
    (folder / "apex/csrc").symlink_to("../csrc")
    commit(folder, {"setup.py": "", "csrc/a.cu": "new"})
    (folder / "apex/csrc").unlink()
    write_files(folder, {"apex/csrc/a.cu": "old", "notes": "", ".git/info/exclude": "notes"})
    source = snapshot(folder, GitCache(tmp_path / "cache", 20))
    assert (source.tree, source.dirty) == (git(folder, "rev-parse", "HEAD^{tree}"), False)


def test_the_users_git_settings_do_not_change_a_tree(world, task, monkeypatch):
    (world.apex / "apex" / "csrc").symlink_to("../csrc")
    world.push({})
    write_files(world.root, {"gitconfig": "[core]\nsymlinks = false\nautocrlf = true\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(world.root / "gitconfig"))
    task("checkout")
    assert (world.tree / "apex" / "csrc").is_symlink()
    assert (world.tree / "notes.txt").read_bytes() == NOTES.encode()


def test_a_commit_that_the_origin_lacks_is_not_blamed_on_the_network(world, task):
    said = task("checkout", code=4, repo_hashtag="1" * 40)
    assert f"does not have apex commit {'1' * 40}" in said and "network" not in said


def test_an_origin_may_be_a_path_from_the_settings_file(world, task):
    world.configure("projects.apex", origin="../apex")
    task("checkout")
    assert subjects(world) == ["Start"]


@pytest.mark.slow
def test_a_lone_cr_in_a_subject_is_no_second_commit(world, call):
    subject = f"Tune\r{'1' * 40} Invented\x0cpage"
    call("lock", "--out", "old.json")
    pushed = world.push({}, subject)
    call("lock", "--out", "new.json")
    (apex,) = (change for change in call.json("diff", "old.json", "new.json")["changes"] if change["name"] == "apex")
    assert apex["commits"] == [{"commit": pushed, "subject": subject.replace("\r", " ")}]
    call("checkout")
    commit(world.tree, {"mine.txt": "mine"}, subject)
    call("save-patches")
    assert len(list(world.home.glob("patches/*/*.patch"))) == 1
