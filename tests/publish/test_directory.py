import pytest

from apex_wheels.publish.directory import DirectoryStore
from tests.support.publish_suite import PublishSuite, StoreSuite, UpkeepSuite, backdate
from tests.support.sites import INDEX, FolderSite


@pytest.fixture
def site(tmp_path):
    return FolderSite(tmp_path / "an index #1 é")


class TestDirectory(StoreSuite, PublishSuite, UpkeepSuite):
    pass


def fail_once(monkeypatch, method, ending):
    real = getattr(DirectoryStore, method)

    def failing(store, key, *rest):
        if key.endswith(ending):
            monkeypatch.setattr(DirectoryStore, method, real)
            raise OSError(28, "No space left on device")
        return real(store, key, *rest)

    monkeypatch.setattr(DirectoryStore, method, failing)


def test_an_unfinished_publish_is_left_to_its_owner_or_to_a_repair(desk, site, monkeypatch):
    unfinished = desk.build(version="1.2+a")
    fail_once(monkeypatch, "put", "00000001.json")
    assert "No space" in desk.dev("publish", code=1).err
    later = desk.release(version="1.1+a")
    assert list(site.packages()) == [later.name]
    assert f"unlisted wheel: {INDEX}{unfinished.name}" in desk.dev("verify-index", code=1).out
    desk.dev("verify-index", "--repair")
    assert "_tested-on" in site.json_files()[unfinished.name]
    assert site.packages()[unfinished.name].is_yanked  # it must not replace what was published since
    site.assert_no_link_dangles()


@pytest.mark.parametrize(("method", "ending"), [("put", "apex/index.html"), ("delete", ".whl")])
def test_an_interrupted_prune_is_finished_by_the_next(desk, site, monkeypatch, method, ending):
    old, new = desk.release(version="1.0+a"), desk.release(version="1.1+a")
    fail_once(monkeypatch, method, ending)
    desk.dev("prune", "--older-than", 0, "--yes", code=1)
    site.assert_no_link_dangles()
    assert "interrupted prune" in desk.dev("prune", "--older-than", 0, "--yes").out
    assert list(site.packages()) == [new.name] and INDEX + old.name not in site.snapshot()


def test_prune_spares_the_torch_that_a_remaining_wheel_needs(desk, site):
    projects = ("pytorch", "apex")
    desk.build(projects=projects)
    needed = desk.release(project="pytorch", projects=projects, version="2.9.1+rocm7.2.4")
    desk.build()
    unneeded, newest = (desk.release(project="pytorch", version=f"2.9.{patch}+rocm7.2.4") for patch in (2, 3))
    backdate(site, 40)
    assert f"delete {INDEX}{unneeded.name}" in desk.dev("prune", "--older-than", 30, "--yes").out
    assert set(site.packages(project="torch")) == {needed.name, newest.name}


def test_prune_spares_a_tested_wheel_beside_the_last_untested_one(desk, site):
    desk.configure("[families.gfx94X-dcgpu]\ntest = false")
    tested = desk.release(version="1.0+a")
    desk.build(version="1.1+a", smoke=None)
    desk.dev("publish", "--allow-untested")
    last = desk.build(version="1.2+a", smoke=None)
    desk.dev("publish", "--allow-untested")
    desk.dev("prune", "--older-than", 0, "--yes")
    assert list(site.packages()) == [tested.name, last.name]


def test_diff_finds_a_wheel_that_was_only_staged(desk):
    desk.build(smoke=None)
    desk.invoke("publish", "--dev", "--staging")
    later = desk.build(packages={"torch": "2.9.2"})
    assert "torch: 2.9.1+rocm7.2.4 -> 2.9.2" in desk.invoke("diff", "dev", later.parent).out


def test_reading_back_notices_a_wheel_that_changed_in_the_store(desk, site):
    wheel = desk.release()
    site.put(INDEX + wheel.name, b"rot")
    assert "does not have the SHA-256" in desk.dev("publish", code=1).err


def test_a_missing_record_is_reported_and_publishing_again_restores_it(desk, site):
    desk.release()
    site.remove(next(key for key in site.snapshot() if key.endswith(".smoke.json")))
    assert "missing record" in desk.dev("verify-index", "--repair", code=1).out
    desk.dev("publish")
    desk.dev("verify-index")


def test_a_catalog_of_the_wrong_shape_is_rebuilt_unless_a_newer_release_wrote_it(desk, site):
    wheel, key = desk.release(), f"{INDEX}_catalog.json"
    site.put(key, b'{"schema_version": 1, "files": [{}]}')
    assert "damaged catalog" in desk.dev("verify-index", "--repair").out
    assert list(site.packages()) == [wheel.name]
    site.put(key, b'{"schema_version": 3}')
    before = site.snapshot()
    assert "Upgrade" in desk.dev("verify-index", "--repair", code=2).err
    assert site.snapshot() == before


def test_a_malformed_link_on_a_page_of_others_is_passed_over(desk, site):
    far = "apex-0.2.tar.gz"
    links = f'<a href="http://[host/apex-0.1.tar.gz">x</a><a href="https://example.invalid/{far}">x</a>'
    site.put(f"{INDEX}apex/index.html", links.encode())
    wheel = desk.release()
    assert set(site.packages()) == {wheel.name, far}


def test_an_edited_page_is_compared_link_by_link(desk, site):
    wheel = desk.release()
    page = (site.root / INDEX / "apex/index.html").read_text()
    page = page.replace("#sha256=", "#sha256=0").replace("</body>", '<a href="../apex-0.1-py3-none-any.whl">x</a>')
    site.put(f"{INDEX}apex/index.html", page.encode())
    found = desk.dev("verify-index", code=1).out
    assert f"wrong hash: {INDEX}{wheel.name}" in found and f"dangling link: {INDEX}apex-0.1-" in found
    desk.dev("verify-index", "--repair")
    site.assert_no_link_dangles()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["yank", "not a wheel"], "neither a wheel's file name"),
        (["yank", "1.0", "--reason", "x" * 501], "at most 500"),
        (["yank", "1.0", "--reason", "\x1b[2J"], "printable"),
        (["prune"], "--older-than 30"),
        (["prune", "--older-than", "a week"], "whole number"),
        (["verify-index"], "There is no index"),
    ],
)
def test_wrong_usage(desk, site, words, message):
    assert message in desk.dev(*words, code=2).err
    assert not site.root.exists()
