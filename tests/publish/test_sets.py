"""A channel with several projects: what its lines and `install` give, beside a default index of namesakes."""

import pytest
from bs4 import BeautifulSoup

from apex_wheels.consumer import environment
from tests.support.sites import INDEX, STAGING, get
from tests.support.upstreams import HERE, NEW_TORCH, OLD_TORCH, ROCM, offer

LATER_TORCH = f"2.9.2+rocm{ROCM}"
HIP = {"torch/version.py": b"hip = '7.10'"}
TEAM = ("alpha", "beta", "gamma", "delta")


@pytest.fixture(autouse=True)
def namesakes(upstream):
    for name in (*TEAM, "ourlib", "torchsort", "all"):
        for version in ("0", "1.0", "99"):
            offer(upstream.folder / "pypi", name, version, "pypi")
    offer(upstream.folder / "amd", "torch", LATER_TORCH, "amd", extras=["device-gfx942"], files=HIP)
    offer(upstream.folder / "amd", "amd_torch_device_gfx942", LATER_TORCH, "amd")


@pytest.fixture
def add(build):
    """Builds a project in a run of its own. The local version names the torch, as a real one does."""

    def one(project, version="1.0", torch=OLD_TORCH, branch="release/2.9", python=HERE, **options):
        local = torch.partition("+")[0]
        options = {"requires": []} | options
        return build(python, branch, project=project, version=f"{version}+torch.{local}", torch=torch, **options)

    return one


@pytest.fixture
def user(fresh, monkeypatch):
    made = fresh()
    monkeypatch.setenv("VIRTUAL_ENV", str(made.folder))
    monkeypatch.setattr(environment, "working_chips", lambda: ["gfx942"])
    return made


@pytest.fixture
def install(desk, site, user):
    return lambda *words, code=0: desk.invoke("install", "--from", site.url, *words, code=code)


def ours(packages):
    return {name: version for name, (version, maker) in packages.items() if maker == "us"}


def opening_lines(site):
    return [code.text for code in BeautifulSoup(site.front_page(), "html.parser").select("header code")]


def file_line(site, name, index=INDEX, installer="uv pip"):
    return f"{installer} install -r {site.url}{index}{name}-release2.9.txt"


@pytest.mark.slow
def test_both_opening_lines_install_a_channel_that_has_no_apex(desk, site, public, add, fresh, user):
    for name in TEAM:
        add(name)
    desk.dev("publish")
    by_pip, by_tool = opening_lines(site)
    wanted = dict.fromkeys(TEAM, "1.0+torch.2.9.1")
    assert by_pip == file_line(site, "all", installer="pip") and ours(fresh().run(by_pip)) == wanted
    without_flag = desk.invoke("install", "--from", site.url, "--dry", "--json").json
    report = desk.invoke(*by_tool.split()[1:], "--json").json
    assert ours(user.packages()) == wanted and user.packages()["torch"] == (OLD_TORCH, "amd")
    assert report["wheels"] == without_flag["wheels"] and report["torch"] == OLD_TORCH
    assert {"GPU code of alpha", "delta and torch"} <= {check["subject"] for check in report["checks"]}


def test_project_names_what_to_install(desk, add, install):
    for name in ("apex", "alpha", "beta_two"):
        add(name)
    desk.dev("publish")

    def chosen(*words):
        return [name.partition("-")[0] for name in install("--dry", "--json", *words).json["wheels"]]

    assert chosen() == ["apex"]
    assert chosen("--project", " Beta.Two, alpha,") == ["beta_two", "alpha"]
    assert chosen("--project", "ALL") == ["alpha", "apex", "beta_two"]
    assert "Did you mean alpha" in install("--project", "alfha", code=2).err
    assert "names of projects" in install("--project", "alpha==1", code=2).err


@pytest.mark.slow
def test_wheels_that_disagree_give_the_newest_torch_that_has_all(desk, site, add, install, fresh):
    add("alpha"), add("beta")
    desk.dev("publish")
    add("alpha", "1.1", LATER_TORCH)
    desk.dev("publish")
    found = fresh().run(file_line(site, "all"))
    assert ours(found) == dict.fromkeys(["alpha", "beta"], "1.0+torch.2.9.1") and found["torch"][0] == OLD_TORCH
    outcome = install("--project", "all", "--dry", "--json")
    assert outcome.json["torch"] == OLD_TORCH
    for said in (outcome.err, site.front_page(), get(f"{site.url}{INDEX}all-release2.9.txt").decode()):
        assert f"torch {OLD_TORCH}, the newest for which all of them exist. The newest wheels of alpha" in said
    assert ours(fresh().run(file_line(site, "alpha"))) == {"alpha": "1.1+torch.2.9.2"}

    add("beta", torch=LATER_TORCH)
    desk.dev("publish")
    assert fresh().run(file_line(site, "all"))["torch"][0] == LATER_TORCH
    assert "the newest for which" not in site.front_page() + install("--project", "all", "--dry").err


def test_a_branch_that_lacks_a_project_is_not_the_one_on_offer(desk, site, add, install, user, upstream):
    add("alpha"), add("beta"), add("alpha", torch=NEW_TORCH, branch="release/2.11")
    desk.dev("publish")
    assert opening_lines(site)[0].endswith("all-release2.9.txt") and "It leaves out beta" in site.front_page()
    outcome = install("--project", "all", "--dry", "--json")
    assert outcome.json["torch"] == OLD_TORCH and "newest wheels of alpha are for another torch" in outcome.err
    user.run(f"uv pip install --no-deps --index-url {upstream.url}/amd/ torch=={NEW_TORCH}")
    said = install("--project", "all", code=1).err
    assert "No wheel of beta fits" in said and "--project alpha" in said and list(user.packages()) == ["torch"]


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_without_a_common_torch_nothing_is_installed(desk, site, add, install, fresh, installer):
    add("alpha"), add("beta", torch=LATER_TORCH)
    desk.dev("publish")
    assert f"beta: torch {LATER_TORCH}" in install("--project", "all", code=1).err
    page = site.front_page()
    assert "all-release2.9.txt" not in page and "has no such line today" in page
    assert f"torch {OLD_TORCH} for alpha; torch {LATER_TORCH} for beta" in page
    user = fresh()
    assert "no-torch-has-all-projects" in user.run(file_line(site, "all", installer=installer), ok=False)
    assert user.packages() == {}


@pytest.mark.slow
@pytest.mark.parametrize("one_run", [True, False])
def test_a_sibling_is_ours_in_every_line(desk, site, add, install, fresh, user, one_run):
    run = {"projects": ("torchsort", "ourlib")} if one_run else {}
    add("torchsort", **run)
    add("ourlib", requires=["TorchSort>=1", "cxxfilt", "alpha; extra == 'more'", "beta; python_version < '3'"], **run)
    add("alpha"), add("beta")
    published = {each["project"]: each for each in desk.dev("publish", "--json").json["published"]}
    wanted = dict.fromkeys(["ourlib", "torchsort"], "1.0+torch.2.9.1")
    for line in (published["ourlib"]["uv"], published["ourlib"]["shared"]["pip"]):
        assert ours(fresh().run(line)) == wanted
    install("--project", "ourlib")
    assert ours(user.packages()) == wanted and user.packages()["cxxfilt"][1] == "pypi"


def test_a_siblings_version_is_one_that_the_wheel_accepts(desk, site, add, fresh):
    add("torchsort"), add("ourlib", requires=["torchsort<2"])
    desk.dev("publish")
    add("torchsort", "2.0")
    desk.dev("publish")
    assert ours(fresh().run(file_line(site, "all")))["torchsort"] == "1.0+torch.2.9.1"
    assert "newest wheels of torchsort are passed over" in site.front_page()


def named_in(site, project):
    lines = get(f"{site.url}{INDEX}{project}-release2.9.txt").decode().splitlines()
    wheels = (line.partition("#sha256")[0].rpartition("/")[2] for line in lines if INDEX in line and "#sha256" in line)
    return {wheel.partition("%2B")[0] for wheel in wheels}


def test_a_sibling_is_one_that_the_wheel_has_passed_with(desk, site, add):
    first = add("torchsort")
    add("ourlib", requires=["torchsort"], record={"beside": (first.name,)})
    desk.dev("publish")
    second = add("torchsort", "2.0")
    desk.dev("publish")
    assert named_in(site, "ourlib") == named_in(site, "all") == {"ourlib-1.0", "torchsort-1.0"}
    assert named_in(site, "torchsort") == {"torchsort-2.0"}
    add("ourlib", requires=["torchsort"], record={"beside": (second.name,)})
    desk.dev("publish")
    assert named_in(site, "all") == {"ourlib-1.0", "torchsort-2.0"}


def test_a_shared_sibling_suits_all_that_need_it(desk, site, add):
    first = add("torchsort")
    for name in ("alpha", "beta"):
        add(name, requires=["torchsort"], record={"beside": (first.name,)})
    desk.dev("publish")
    second = add("torchsort", "2.0")
    add("beta", "2.0", requires=["torchsort"], record={"beside": (second.name,)})
    desk.dev("publish")
    assert named_in(site, "all") == {"alpha-1.0", "beta-1.0", "torchsort-1.0"}
    add("gamma", requires=["torchsort>=2"])
    desk.dev("publish")
    assert named_in(site, "all") == {"alpha-1.0", "beta-2.0", "gamma-1.0", "torchsort-2.0"}, "none passed together"


def test_a_sibling_behind_an_extra_is_ours(desk, site, add):
    add("alpha"), add("beta", requires=["alpha; extra == 'fast'"]), add("ourlib", requires=["beta[Fast]"])
    desk.dev("publish")
    assert named_in(site, "ourlib") == {"ourlib-1.0", "beta-1.0", "alpha-1.0"}
    assert named_in(site, "beta") == {"beta-1.0"}


def test_wheels_that_rule_out_each_others_requirements_are_never_in_one_line(desk, site, add):
    add("alpha", requires=["cxxfilt<2"]), add("beta", requires=["cxxfilt>=2"])
    desk.dev("publish")
    assert not named_in(site, "all") and "alpha requires cxxfilt&lt;2, and beta requires" in site.front_page()
    add("beta", "1.1")
    desk.dev("publish")
    add("beta", "1.2", requires=["cxxfilt>=2"])
    desk.dev("publish")
    add("alpha", "1.1", requires=["cxxfilt<2"])
    desk.dev("publish")
    assert named_in(site, "all") == {"alpha-1.1", "beta-1.1"}


@pytest.mark.slow
def test_a_wheel_whose_sibling_is_withdrawn_is_not_offered(desk, site, add, install, fresh):
    sibling = add("torchsort")
    add("ourlib", requires=["torchsort"]), add("alpha")
    desk.dev("publish")
    desk.dev("yank", sibling.name)
    assert set(ours(fresh().run(file_line(site, "all")))) == {"alpha"}, "it holds back no other project"
    assert "leaves out ourlib, torchsort" in install("--project", "all").err
    assert "leaves out ourlib" in site.front_page()
    assert "it needs torchsort" in install("--project", "ourlib", code=1).err
    assert "no-wheel-for-this-python" in fresh().run(file_line(site, "ourlib"), ok=False)
    assert "it needs torchsort" in site.front_page() and "ourlib @" not in site.front_page()


def test_a_staged_wheel_finds_its_sibling_among_the_released(desk, site, add, fresh):
    add("torchsort")
    desk.dev("publish")
    add("ourlib", requires=["torchsort"], smoke=None)
    desk.dev("publish", "--staging", "--project", "ourlib")
    assert set(ours(fresh().run(file_line(site, "ourlib", STAGING)))) == {"ourlib", "torchsort"}


@pytest.mark.slow
def test_one_address_is_given_for_a_torch_that_only_some_wheels_copied(desk, site, add, fresh):
    add("alpha")
    desk.dev("publish")
    add("beta")
    desk.dev("publish", "--project", "beta", "--with-torch")
    assert f"{site.url}_torch/" in get(f"{site.url}{INDEX}all-release2.9.txt").decode()
    assert set(ours(fresh().run(file_line(site, "all")))) == {"alpha", "beta"}


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_the_line_for_an_installed_torch_takes_none_from_an_index(desk, site, add, fresh, installer):
    for name in ("alpha", "beta"):
        add(name, packages={"torch": OLD_TORCH, "installed": True})
    desk.dev("publish")
    user, line = fresh(), file_line(site, "all", installer=installer)
    assert "torch" in user.run(line, ok=False) and "is already installed" in site.front_page()
    user.run(f"uv pip install torch=={OLD_TORCH} rocm=={ROCM} rocm-sdk-core=={ROCM}")
    assert set(ours(user.run(line))) == {"alpha", "beta"}


@pytest.mark.slow
def test_prune_keeps_what_the_lines_lead_to(desk, site, add, fresh):
    add("torchsort"), add("ourlib", requires=["torchsort"]), add("alpha")
    desk.dev("publish")
    add("torchsort", torch=LATER_TORCH), add("alpha", torch=LATER_TORCH)
    desk.dev("publish", "--project", "torchsort,alpha")
    desk.dev("prune", "--older-than", "0", "--yes")
    assert set(ours(fresh().run(file_line(site, "all")))) == {"torchsort", "ourlib", "alpha"}
