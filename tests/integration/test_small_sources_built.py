"""Projects whose source has a habit, built to an audited wheel in the small world, with the real setuptools-scm."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.extension import FILES, SETUP
from tests.support.world import commit, git, write_files

REQUIRES = '[build-system]\nrequires = ["setuptools", "torch"{}]\n'
BACKEND = """\
from setuptools.build_meta import *
def get_requires_for_build_wheel(config_settings=None):
    return ["setuptools-scm"]
"""


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setuptools-scm")
    subprocess.run([sys.executable, "-m", "pip", "download", "-qd", folder, "setuptools-scm==9.2.2"], check=True)
    return list(folder.glob("*.whl"))


@pytest.fixture
def with_scm(world, downloaded):
    for wheel in downloaded:
        page = f'<a href="{wheel.as_uri()}">{wheel.name}</a>'
        write_files(world.root / "default-index", {f"{wheel.name.split('-')[0].replace('_', '-')}/index.html": page})


def built(world, project):
    """The wheel's manifest and its library."""
    assert "audit passed" in world.run("build", "--project", project).said
    folder = world.result() / "tiny_ext"
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        library = wheel.read(next(name for name in wheel.namelist() if name.endswith(".so")))
    return json.loads((folder / "manifest.json").read_text()), library


def test_a_version_comes_from_the_tag_and_from_the_commits_since(world, with_scm):
    setup = SETUP.replace("version=find_version()", "use_scm_version=True")
    folder = world.root / "tiny"
    commit(folder, FILES | {"setup.py": setup, "pyproject.toml": REQUIRES.format(', "setuptools-scm"')})
    git(folder, "tag", "v1.2.3")
    assert built(world, folder)[0]["wheel"]["version"].startswith("1.2.3+")
    commit(folder, {"later": ""})
    assert built(world, folder)[0]["wheel"]["version"].startswith("1.2.4.dev1+")


def test_a_project_in_a_subfolder_is_built_with_the_headers_above_it(world):
    setup = SETUP.replace('_C", sources', '_C", sources, include_dirs=[os.path.abspath("../../include")]')
    kernel = FILES["csrc/kernel.cu"] + "#include <word.h>\nconst char* word() { return WORD; }\n"
    files = FILES | {"setup.py": setup, "csrc/kernel.cu": kernel}
    root = world.root / "library"
    commit(root, {f"bindings/torch/{name}": text for name, text in files.items()} | {"include/word.h": ""})
    commit(root, {"include/word.h": '#define WORD "committed word"\n'})
    assert b"committed word" in built(world, f"git+{root.as_uri()}#subdirectory=bindings/torch")[1]
    write_files(root, {"include/word.h": '#define WORD "edited word"\n'})
    assert b"edited word" in built(world, root / "bindings/torch")[1]


def test_what_a_backend_asks_for_is_there_when_setup_imports_it(world, with_scm):
    pyproject = REQUIRES.format("") + 'build-backend = "backend"\nbackend-path = ["."]\n'
    files = {"setup.py": f"import setuptools_scm\n{SETUP}", "backend.py": BACKEND, "pyproject.toml": pyproject}
    commit(folder := world.root / "tiny", FILES | files)
    git(folder, "tag", "v1.2.3")
    manifest, _ = built(world, folder)
    (packages,) = manifest["lock"]["packages"].values()
    assert any(pin.startswith("setuptools-scm==9.2.2 --hash=") for pin in packages["pins"])
    assert manifest["wheel"]["version"].startswith("2.1.2+")
