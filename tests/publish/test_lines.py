"""Every line that we print, run by real pip and uv beside a default index that has the same names and versions."""

import json
import shutil
from urllib.parse import quote

import pytest
from bs4 import BeautifulSoup

from apex_wheels.system.workspace import sha256_of
from tests.support.sites import INDEX, get
from tests.support.upstreams import HERE, NEW, NEW_TORCH, OLD, OLD_TORCH, PYTHONS, ROCM, locked, offer, whole_set

INSTALLERS = ["pip", "uv"]


def on_the_page(site, inside):
    """What the front page offers to copy, by its caption."""
    figures = BeautifulSoup(site.front_page(), "html.parser").select(f"{inside} > figure")
    return {figure.figcaption.text: figure.code.text for figure in figures}


@pytest.mark.slow
def test_with_two_indexes_the_default_one_supplies_rocm(upstream, fresh):
    """The stand-ins are awkward enough: this is the line that we used to print."""
    found = fresh().run(f"pip install --extra-index-url {upstream.url}/amd/ torch=={OLD_TORCH}")
    assert found["rocm"] == (ROCM, "pypi")


@pytest.mark.slow
@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_wheels_line_takes_torch_and_rocm_only_from_their_index(desk, site, build, fresh, upstream, installer):
    build()
    (wheel,) = desk.dev("publish", "--json").json["published"]
    assert on_the_page(site, "details")[installer] == wheel[installer]
    assert fresh().run(wheel[installer]) == whole_set()
    shutil.rmtree(upstream.folder / "amd/rocm-sdk-core")
    assert "403" in fresh().run(f"{wheel[installer]} --no-cache-dir", ok=False)


@pytest.mark.slow
def test_the_pages_pyproject_and_requirements_give_the_same(desk, site, build, fresh, public):
    build()
    desk.dev("publish")
    forms = on_the_page(site, "details")
    for line in ("pip install -r requirements.txt", "uv pip install -r requirements.txt", "uv sync"):
        user = fresh()
        (user.folder / "requirements.txt").write_text(forms["requirements.txt"])
        (user.folder / "pyproject.toml").write_text(forms["pyproject.toml, for uv"])
        assert user.run(line) == whole_set()


@pytest.mark.slow
def test_the_shared_form_is_short_and_holds_for_every_python(desk, site, build, fresh, public):
    for python in PYTHONS:
        build(python, version=f"{OLD}.py{python}")
    build(HERE, "release/2.11", version=NEW, torch=NEW_TORCH, gfx="gfx950-dcgpu")
    said = desk.dev("publish").out
    shared = on_the_page(site, "#apex-gfx94X-dcgpu td")
    assert shared["pip"] == f"pip install -r {site.url}{INDEX}apex-release2.9.txt" and shared["pip"] in said
    for installer in ("pip", "uv pip"):
        nested = f"echo {shared['pip'].removeprefix('pip install ')} > theirs.txt; {installer} install -r theirs.txt"
        assert fresh().run(nested) == whole_set(f"{OLD}.py{HERE}")
    for python in PYTHONS:
        assert fresh().run(f"{shared['uv']} --python-version {python}") == whole_set(f"{OLD}.py{python}")


@pytest.mark.slow
@pytest.mark.parametrize("installer", INSTALLERS)
def test_the_shared_form_fails_where_no_wheel_is_left(desk, build, fresh, upstream, installer):
    for version in ("0", "0+no.wheel.for.this.python"):  # a stranger can read the file, and upload what it asks for
        offer(upstream.folder / "pypi", "apex", version, "pypi")
    build("3.10")
    wheel = build(version=f"{OLD}.1")
    line = desk.dev("publish", "--json").json["published"][0]["shared"][installer]
    desk.dev("yank", wheel.name)
    user = fresh()
    assert "no-wheel-for-this-python" in user.run(line, ok=False)
    assert user.packages() == {}


def test_a_yank_without_the_settings_keeps_the_public_address(desk, site, build, public):
    build()
    desk.dev("publish")
    wheel = build(version=f"{OLD}.1")
    desk.dev("publish")
    desk.configure("")
    desk.dev("yank", wheel.name)
    shared = get(f"{site.url}{INDEX}apex-release2.9.txt").decode()
    assert f"apex @ {site.url}{INDEX}apex-{quote(OLD)}-" in shared and "file:" not in shared + site.front_page()


def test_a_link_with_a_bare_plus_is_cleaned(desk, build, fresh, upstream):
    page = upstream.folder / "amd/torch/index.html"
    page.write_text(page.read_text().replace("%2B", "+"))
    (torch,) = page.parent.glob(f"torch-{OLD_TORCH}-*")
    build(packages=locked(upstream.url) | {"first_hashes": {"torch": sha256_of(torch)}})
    assert fresh().run(desk.dev("publish", "--json").json["published"][0]["uv"]) == whole_set()


def test_a_family_gets_its_chips_shared_device_packages_and_no_others(desk, build, fresh):
    build(gfx="gfx120X-all")
    found = fresh().run(desk.dev("publish", "--json").json["published"][0]["uv"])
    devices = {name.removeprefix("amd_torch_device_"): maker for name, (_, maker) in found.items() if "device" in name}
    assert devices == {"gfx1200": "amd", "gfx1201": "amd", "gfx12_0": "amd"}


@pytest.mark.slow
@pytest.mark.parametrize("installer", INSTALLERS)
def test_no_index_supplies_a_torch_that_must_be_installed_already(desk, build, fresh, upstream, installer):
    build(packages={"torch": OLD_TORCH, "installed": True})
    line, user = desk.dev("publish", "--json").json["published"][0][installer], fresh()
    assert "torch" in user.run(line, ok=False)
    before = user.run(f"uv pip install torch=={OLD_TORCH} rocm=={ROCM} rocm-sdk-core=={ROCM}")
    assert user.run(line) == before | {"apex": (OLD, "us"), "cxxfilt": ("0.3", "pypi")}


@pytest.mark.slow
def test_a_torch_of_our_own_comes_from_our_index(desk, build, fresh, upstream):
    packages = locked(upstream.url) | {"torch": "source", "pins": (f"rocm=={ROCM}", f"rocm-sdk-core=={ROCM}")}
    options = {"projects": ("pytorch", "apex"), "packages": packages}
    torch = build(project="pytorch", version=OLD_TORCH, requires=[f"rocm=={ROCM}"], **options)
    build(built_against=torch, **options)
    for wheel in desk.dev("publish", "--json").json["published"]:
        found = fresh().run(wheel["uv"])
        assert (found["torch"], found["rocm_sdk_core"]) == ((OLD_TORCH, "us"), (ROCM, "amd"))
    desk.dev("verify-index")


@pytest.mark.slow
def test_what_jit_ops_need_is_said(desk, site, build, fresh):
    build(jit=("syncbn", "mlp_cuda"))
    said, page = desk.dev("publish").out, BeautifulSoup(site.front_page(), "html.parser")
    for text in (said, page.text):
        assert "2 of its ops compile on first use. This needs g++" in text
    line = on_the_page(site, "details")["This adds the compiler of its ROCm"]
    adding, unpacking = line.split(" && ")
    assert line in said and unpacking == "rocm-sdk init" and fresh().run(adding) == {"rocm_sdk_devel": (ROCM, "amd")}


@pytest.mark.slow
def test_a_wheel_of_the_first_release_has_no_line_until_its_torch_is_located(desk, site, build, fresh):
    wheel = build()
    desk.dev("publish")
    catalog = json.loads(get(f"{site.url}{INDEX}_catalog.json"))
    del catalog["files"][0]["origin"]["torch"]["files"]
    site.put(f"{INDEX}_catalog.json", json.dumps(catalog).encode())
    (record,) = site.root.glob(f"{INDEX}_records/*.manifest.json")
    record.write_bytes(wheel.with_name("manifest.json").read_bytes())  # that release withheld nothing
    site.remove(f"{INDEX}apex-release2.9.txt")
    build(gfx="gfx950-dcgpu")
    desk.dev("publish", "--gfx", "gfx950-dcgpu")
    assert on_the_page(site, "#apex-gfx94X-dcgpu *") == {} and "verify-index --repair" in site.front_page()
    desk.dev("verify-index", "--repair")
    assert fresh().run(on_the_page(site, "#apex-gfx94X-dcgpu td")["uv"]) == whole_set()
