"""What a built wheel requires, and what that brings with it."""

import json

import pytest

from apex_wheels.system.archives import metadata_of_wheel
from tests.support import binaries
from tests.support.team import MEDIAN, write_project
from tests.support.world_index import Index


def configure(world, name, code="", requires=(), files=None, **recipe):
    origin = write_project(world.root / name, code, requires, files)
    world.configure(f"projects.{name}", distribution=name, origin=origin, hipify="none", **recipe)


@pytest.mark.slow
def test_a_sibling_that_is_required_by_its_address_is_still_our_wheel(world, call):
    configure(world, "fastsort", "sort = sorted\n")
    configure(world, "ourlib", MEDIAN, requires=[f"fastsort @ git+{(world.root / 'fastsort').as_uri()}@master"])
    call("build", "--project", "ourlib")
    (wheel,) = (world.result() / "ourlib").glob("*.whl")
    assert b"Requires-Dist: fastsort\n" in metadata_of_wheel(wheel)
    assert "ourlib" in json.loads(wheel.with_name("audit.json").read_text())["imported"]


@pytest.mark.slow
def test_nvidias_libraries_are_refused_when_another_requirement_brings_them(world, call):
    index = Index(world.root / "default-index")
    index.add("nvidia-cublas-cu12", "12.0", {"nvidia/cublas/lib/libcublas.so.12": binaries.library()})
    index.add("nvidia-ml-py", "12.0", {"pynvml.py": ""})
    index.add("kernels", "1.0", {"kernels.py": ""}, requires=["nvidia-cublas-cu12"])
    index.add("monitor", "1.0", {"monitor.py": "import pynvml"}, ["nvidia-ml-py; extra == 'gpu'"], ["gpu"])
    configure(world, "ourlib", "import monitor\n", requires=["kernels"], add_requirements=["monitor[gpu]"])
    assert "NVIDIA's nvidia-cublas-cu12, through kernels" in call("build", "--project", "ourlib", code=1)
    world.configure("projects.ourlib", drop_requirements=["kernels"])
    call("build", "--project", "ourlib")
    assert "ourlib" in json.loads((world.result() / "ourlib/audit.json").read_text())["imported"]


@pytest.mark.slow
def test_a_module_that_only_a_function_imports_must_be_shipped(world, call):
    configure(world, "ourlib", "def area():\n    from .tools import shapes\n", files={"ourlib/tools/shapes.py": ""})
    assert "ourlib.tools, at ourlib/__init__.py:2" in call("build", "--project", "ourlib", code=1)
