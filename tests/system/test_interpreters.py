import subprocess
import sys
import zipfile

import pytest

from apex_wheels.system.errors import StageFailed
from apex_wheels.system.interpreters import describe
from tests.support.world import PYTHON, write_files


@pytest.fixture
def site(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    return tmp_path / "lib" / f"python{PYTHON}" / "site-packages"


def test_packages_are_found_however_they_were_installed(tmp_path, site):
    write_files(
        site,
        {
            "torch/__init__.py": "raise SystemExit('torch was imported')",
            "torch/version.py": "__version__ = '2.9.1+cu130'\nhip = None\ncuda = '13.0'\n",
            "torch-2.9.1.dist-info/METADATA": "Name: torch\nLicense: x\n Version: 9\nVersion: 2.9.1\n\nVersion: 8\n",
            "folder-1.egg-info/PKG-INFO": "Name: folder\r\nVersion: 1\r\n",
            "file-2.egg-info": "Name: file\nVersion: 2\n",
            "egg-3.egg/EGG-INFO/PKG-INFO": "Name: egg\nVersion: 3\n",
            "half_removed-5.dist-info/RECORD": "",
            "behind/torch-1.dist-info/METADATA": "Name: torch\nVersion: 1\n",
            "more.pth": "egg-3.egg\nzipped-4.egg\nbehind\n",
        },
    )
    with zipfile.ZipFile(site / "zipped-4.egg", "w") as egg:
        egg.writestr("EGG-INFO/PKG-INFO", "Name: zipped\nVersion: 4\n")
    python = describe(tmp_path / "bin" / "python")
    assert python.packages == {"torch": "2.9.1", "folder": "1", "file": "2", "egg": "3", "zipped": "4"}
    assert (python.minor, python.torch.version, python.torch.cuda) == (PYTHON, "2.9.1", "13.0")


def test_a_torch_without_metadata_is_named(tmp_path, site):
    write_files(site, {"torch/__init__.py": "", "torch/version.py": ""})
    with pytest.raises(StageFailed, match="No package metadata was found for the torch in"):
        describe(tmp_path / "bin" / "python")
