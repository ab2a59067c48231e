"""Broken files are found before anything is installed or compiled."""

import pytest

from tests.support.world import PYTHON, SETUP_PY, write_files
from tests.support.world_index import FILES, torch_files
from tools.mirror.pythons import installed_pythons

CONFLICT = "int a;\r\n<<<<<<< HEAD\r\nint b;\r\n=======\r\nint c;\r\n>>>>>>> 1234567 (Back-port)\r\n"


def refusal(world, call):
    said = call("build", code=1)
    assert "environment" not in world.manifest()["stages"]
    return said


@pytest.mark.slow
def test_markers_and_syntax_errors_are_named_with_file_line_and_commit(world, call):
    (world.apex / "apex/csrc").symlink_to("../csrc")
    (world.apex / "apex/op_builder").symlink_to("../op_builder")
    jit = dict.fromkeys(["op_builder/__init__.py", "op_builder/all_ops.py"], "")
    merge = world.push(jit | {"csrc/mlp/only_jit.cu": CONFLICT, "op_builder/mlp.py": CONFLICT}, "Merge badly")
    typo = world.push({"apex/optimizers/__init__.py": "x = 1\n\ndef f(:\n", "compatibility/mlp.py": "return\n"}, "Typo")
    world.push({"csrc/mlp/only_jit.cu": f"// moved down\n{CONFLICT}"}, "Innocent")
    patch = "Subject: Mine\n\n---\n--- /dev/null\n+++ b/apex/mine.py\n@@ -0,0 +1 @@\n+print 'x'\n"
    write_files(world.home, {"patches/apex/1.patch": patch})
    said = refusal(world, call)
    assert f"  csrc/mlp/only_jit.cu:3: a merge-conflict marker (commit {merge[:12]}, 'Merge badly')" in said
    assert "  op_builder/mlp.py:2: a merge-conflict marker" in said
    assert (
        f"  apex/optimizers/__init__.py:3: Python {PYTHON} cannot read this: invalid syntax (commit {typo[:12]}" in said
    )
    assert "  compatibility/mlp.py:1: " in said
    assert "  apex/mine.py:1: " in said and "patch or submodule commit 'Mine'" in said


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, -1], ids=["oldest", "newest"])
def test_syntax_is_judged_by_the_cells_python(world, call, which):
    python = installed_pythons()[which]
    first_in = {11: "try: pass\nexcept* OSError: pass", 12: "type X = int", 13: "type X[T = int] = T", 14: "t'{1}'"}
    world.push({f"apex/new_in_{minor}.py": text for minor, text in first_in.items()} | {"apex/z.py": "("})
    world.configure("matrix", pythons=[python])
    said = call("build", code=1)
    refused = {minor for minor in first_in if f"apex/new_in_{minor}.py" in said}
    assert refused == {minor for minor in first_in if minor > int(python.split(".")[1])}
    assert f"apex/z.py:1: Python {python} cannot read this" in said


@pytest.mark.slow
def test_what_only_looks_broken_or_is_not_shipped_raises_no_alarm(world):
    titles = '"""\nSummary\n=======\n\nDetails\n<<<<<<<\n\nExample\n>>>>>>>\n\n>>> 1\n"""\n'
    world.push(
        {
            "apex/titles.py": titles,
            "apex/saved_on_windows.py": "\ufeffpattern = '\\d'\r\n",
            "apex/latin.py": b"# coding: latin-1\nname = '\xe9'\n",
            "apex/py399_intrinsics.py": "syntax of the future\n",
            "apex/examples/no_package.py": "print 'old'\n",
            "apex/contrib/csrc/classic_trees_ship_none.cu": CONFLICT,
            "tests/L0/test_x.py": CONFLICT,
            "README.md": CONFLICT,
        }
    )
    world.run("build")


@pytest.mark.slow
def test_a_broken_file_that_only_the_build_knows_to_ship_is_refused_too(world):
    setup = SETUP_PY.replace('packages=["apex"]', 'packages=["apex"], package_data={"apex": ["*.cu"]}')
    pushed = world.push({"setup.py": setup, "apex/kernel.cu": CONFLICT})
    assert f"apex/kernel.cu:2: a merge-conflict marker (commit {pushed[:12]}" in world.run("build", code=1).said
    assert not list(world.result().glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["torch", "script"])
def test_hipify_that_converts_nothing_of_a_cuda_tree_is_an_error(world, call, how):
    idle = (FILES / "hipify_python.py").read_text().replace('".cu"', '".none"')
    torch = torch_files("2.9.2+rocm7.2.4") | {"torch/utils/hipify/hipify_python.py": idle}
    world.index.add("torch", "2.9.2+rocm7.2.4", torch, ["rocm[libraries]==7.2.4"])
    world.push({"convert.py": ""})
    world.configure("projects.apex", hipify=how, hipify_script="convert.py")
    assert "converted no file, though the tree has CUDA sources such as csrc/adam.cu" in call("hipify", code=1)
