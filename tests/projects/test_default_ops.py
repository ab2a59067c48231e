"""What a default apex wheel holds: the optional ops that its tree has, and the mends."""

import re
import shlex
import zipfile

import pytest

from tests.support.world import SETUP_PY

SOFTMAX, ROTARY = "scaled_softmax_cuda", "fused_rotary_positional_embedding"
ALL_OPS = f"""
class Builder:
    def __init__(self, name):
        self.BUILD_VAR, self.is_compatible = "BUILD_" + name, lambda: name != "{ROTARY}"

ALL_OPS = {{name: Builder(name) for name in ("amp_C", "fused_layer_norm_cuda", "{SOFTMAX}", "{ROTARY}")}}
"""
AS_ASKED = f"""
ops["{SOFTMAX}"] = ["csrc/softmax.cu"]
ops = {{name: files for name, files in ops.items() if os.environ.get("BUILD_" + name)}}
with open("apex/git_version_info_installed.py", "w") as info:
    print("installed_ops =", {{name: name in ops for name in (*ops, "{SOFTMAX}", "{ROTARY}")}}, file=info)
"""
# In the wheel, for the audit. They call themselves incompatible, so that none is compiled as a trial.
SHIPPED_BUILDERS = f"""
class Softmax:
    sources, is_compatible = list, bool
    NAME = "{SOFTMAX}"
class Rotary(Softmax):
    NAME = "{ROTARY}"
ALL_OPS = {{builder.NAME: builder() for builder in (Softmax, Rotary)}}
"""


@pytest.mark.slow
def test_an_optional_op_is_prebuilt_where_it_can_be_and_else_the_error_gives_the_command_without_it(world):
    world.index.add("setuptools", "80.0")  # a JIT-style wheel requires it
    setup_py = SETUP_PY.replace("# more", AS_ASKED).replace('["apex"]', '["apex", "apex.op_builder"]')
    setup_py = setup_py.replace("CUDAExtension(name", 'CUDAExtension("apex." + name')
    tree = {"setup.py": setup_py, "op_builder/all_ops.py": ALL_OPS, "apex/op_builder/all_ops.py": SHIPPED_BUILDERS}
    world.push(tree | {"csrc/softmax.cu": "int softmax() { return 1; }\n"})
    world.run("build")
    ops = world.manifest()["ops"]
    assert ops["prebuilt"] == ["amp_C", "fused_layer_norm_cuda", SOFTMAX] and ops["jit"] == [ROTARY]

    world.push({"csrc/softmax.cu": "#error not ported\n"})
    command = re.search(r"invoke (build .*--skip-ops \S+)", world.run("build", code=1).said)[1]
    world.run(*shlex.split(command))
    assert world.manifest()["ops"]["prebuilt"] == ["amp_C", "fused_layer_norm_cuda"]


@pytest.mark.slow
def test_the_manifest_lists_the_mends_that_the_wheel_has_a_use_for_and_a_setting_turns_them_off(world):
    def shipped():
        return [name for name in zipfile.ZipFile(world.wheel()).namelist() if "/mends/" in name]

    world.run("build")
    mended = world.manifest()
    assert {"empty_tensors", "empty_batch"} <= mended["mends"].keys() and "mlp" not in mended["mends"] and shipped()
    world.configure("projects.apex", mends=False)
    world.run("build")
    assert not world.manifest().get("mends") and not shipped()
    assert world.manifest()["wheel"]["name"] != mended["wheel"]["name"]
