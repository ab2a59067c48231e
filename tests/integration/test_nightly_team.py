"""A team's nightly, by the pipelines' own commands: projects hold each other back only where one needs the other."""

import os

import pytest
from bs4 import BeautifulSoup
from junitparser import JUnitXml

from tests.support.ci_services import Azure, GitHub
from tests.support.gpu_world import make_testable
from tests.support.team import write_project, write_team
from tests.support.upstreams import Environment
from tests.support.world_index import Index

MI300 = "linux-gfx942-1gpu-ccs-csp-ossci-rocm"


def configure(world, origins):
    for name, origin in origins.items():
        world.configure(f"projects.{name}", distribution=name, origin=origin, hipify="none")
        world.configure(f"projects.{name}.smoke.checks", loads=f"import {name}._C; assert {name}._C.__name__")
    world.configure("matrix", projects=list(origins))
    world.configure("channels.nightly", root=str(world.root / "published"), repository="team/wheels")


def projects_in(index):
    return sorted(path.name.partition("-")[0] for path in index.glob("*/*.whl"))


def install_by_the_front_page(world, monkeypatch):
    """What the page's first line installs, with a stranger's `fastsort` on the default index."""
    Index(world.root / "default-index").add("fastsort", "99", {"fastsort/__init__.py": "raise SystemExit('theirs')"})
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": world.env["UV_DEFAULT_INDEX"]}.items():
        monkeypatch.setenv(name, value)
    line = BeautifulSoup((world.root / "published/index.html").read_text(), "html.parser").code.text
    user = Environment(world.root / "user")
    user.packages = lambda: sorted(path.name.partition("-")[0] for path in user.site.glob("*.dist-info"))
    return line, user.run(f"{line} && bin/python -c 'import ourlib; assert ourlib.median([3, 1, 2]) == 2'")


@pytest.mark.parametrize(("service", "has_runner"), [(GitHub, True), (Azure, False)])
def test_broken_projects_hold_back_only_what_needs_them(world, monkeypatch, service, has_runner):
    make_testable(world)
    origins = write_team(world.root / "team")
    origins["onold"] = write_project(world.root / "team/onold", requires=["oldnorm"])
    origins["gone"] = (world.root / "team/gone").as_uri()
    configure(world, origins)
    with service(world, runners={MI300: "gfx942"} if has_runner else {}) as started:
        night = started.run(scheduled=True)
    index = world.root / "published"
    assert projects_in(index / "v2-staging") == ["fastsort", "ourlib"], night.log
    assert projects_in(index / "v2") == (["fastsort", "ourlib"] if has_runner else []), night.log
    assert {"build", "stage", "publish"} <= set(night.failed) and len(started.tracker.items) == 1
    builds = {name: machine.failed for name, machine in night.machines.items() if name.startswith("build")}
    assert sorted(builds.values()) == [False, True], "one job for each group of projects that need each other"
    (suite,) = JUnitXml.fromfile(str(night.artifacts["junit"] / "cells.xml"))
    passed = {case.classname: case.is_passed for case in suite}
    assert passed == {"fastsort": has_runner, "ourlib": has_runner, "oldnorm": False, "onold": False, "gone": False}

    line, installed = install_by_the_front_page(world, monkeypatch)
    assert f"/{'v2' if has_runner else 'v2-staging'}/gfx94X-dcgpu/all-release2.9.txt" in line
    assert {"fastsort", "ourlib", "torch"} <= set(installed)
