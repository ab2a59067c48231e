import json
import os
import shutil
import zipfile

import pytest

from apex_wheels.package.sbom import SBOM, _version_in
from tests.support.world import git


@pytest.mark.slow
def test_a_wheel_lists_what_it_was_made_from_and_nothing_of_this_machine(world, call):
    call("build")
    manifest, content = world.manifest(), world.wheel().read_bytes()
    version = manifest["wheel"]["version"]
    text = zipfile.ZipFile(world.wheel()).read(f"apex-{version}.dist-info/{SBOM}").decode()
    bill = json.loads(text)
    wheel = bill["metadata"]["component"]
    assert (bill["bomFormat"], wheel["version"]) == ("CycloneDX", version) and "pypi" not in wheel["purl"]
    assert {"name": "apex-wheels:source-commit", "value": git(world.apex, "rev-parse", "HEAD")} in wheel["properties"]
    assert {"name": "apex-wheels:gpu-target", "value": "gfx942"} in wheel["properties"]
    needed = {component["name"]: component["version"] for component in bill["components"]}
    assert needed == {name: manifest["versions"][name] for name in ("python", "rocm", "torch")}
    assert "://" not in text and str(world.root) not in text

    elsewhere = shutil.copytree(world.apex, world.root / "user:secret@host")
    umask = os.umask(0o077)
    try:
        call("build", "--gitrepo-origin", elsewhere, env={"APEX_WHEELS_WORKDIR": "other"})
    finally:
        os.umask(umask)
    assert world.wheel(work="other").read_bytes() == content


def test_only_the_number_is_taken_from_a_compilers_words():
    assert _version_in("HIP 7.2.53211-abc, AMD clang version 22.0.0git (https://u:secret@10.0.0.1/llvm)") == "7.2.53211"
    assert _version_in("/home/me/gcc-1.2/g++ (Debian 12.2.0-14+deb12u1) 12.3.0") == "12.3.0"
    assert _version_in("nvcc V13.0.88") == "13.0.88"
