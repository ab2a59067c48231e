import pytest

from apex_wheels.plan.pins import Pin, find_pin
from apex_wheels.system.errors import StageFailed

COMMIT, OTHER = "267d3973d0774ada55eaf1092a82c0d2a9bba78d", "8d873bb61daff04e77fedc0673f420f440a430a2"
ORIGIN = "https://github.com/ROCm/apex"
ROW = f"ubuntu|pytorch|apex|release/1.9.0|{COMMIT}|{ORIGIN}"
CLEAN = f"{ROW}\n{ROW.replace('ubuntu', 'centos')}\nubuntu|pytorch|triton|main|none|x\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("|", " \t| "),
        CLEAN.replace("\n", "\u00a0\n\n  \n"),
        CLEAN.replace("|apex|", "|APEX|").replace(COMMIT, COMMIT.upper()),
        f"# centos|pytorch|apex|master|{OTHER}|{ORIGIN}\n{ROW}  # bumped",
        f"{ROW}\n{ROW.replace('/ROCm/', '/ROCmSoftwarePlatform/')}.git",
        f"{ROW}\t# bumped",
        f"a broken row of another project\n{ROW}",
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(text):
    assert find_pin(text.encode(), "apex", "here") == Pin("release/1.9.0", COMMIT, ORIGIN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no related_commits"),
        (b"", "no row for apex"),
        (CLEAN.replace("|apex|", "|ao|").encode(), "no row for apex"),
        (ROW.replace(COMMIT, "TODO").encode(), "line 1, has 'TODO'"),
        (ROW.replace(COMMIT, "0" * 40).encode(), "in place of a full commit id"),
        (ROW.replace(COMMIT, COMMIT[:7]).encode(), "in place of a full commit id"),
        (f"{ROW}\n{ROW.replace(COMMIT, OTHER)}".encode(), f"contradicts itself(.|\n)*line 2: {OTHER}"),
        (f"{ROW}\n{ROW.replace('ROCm', 'fork')}".encode(), "contradicts itself"),
        (f"{ROW}\nubuntu|pytorch|apex|master".encode(), "line 2, is not os"),
        (f"<<<<<<< HEAD\n{ROW}".encode(), "conflict marker"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_placeholder_or_contradictory_pin_is_an_error(content, cause):
    with pytest.raises(StageFailed, match=cause):
        find_pin(content, "apex", "here")
