"""Upstreams with the same bytes on every machine, and the locks and trees that earlier releases made of them.

To add a release's files to stored/, unpack it with `git archive` into a folder named after it, and run:

    python -m tests.plan.old_world FOLDER
"""

import gzip
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.world import commit, write_files
from tests.support.world_index import Index

STORED = Path(__file__).with_name("stored")
ROOT = "/ROOT"  # stands for the folder that holds the upstreams
SETTINGS = """\
[matrix]
pythons = ["3.11", "3.12"]
torch = ["release/2.9"]
families = ["gfx94X-dcgpu"]

[indexes.per-family]
url = "file:///ROOT/index/{family}/"

[environment]
tools = ["a-tool"]

[projects.pytorch]
origin = "file:///ROOT/pytorch"

[projects.apex]
origin = "file:///ROOT/apex"
requires = []
smoke.test_requires = []
"""
PATCH = "Subject: [PATCH] Mend\n\n---\n--- a/notes.txt\n+++ b/notes.txt\n@@ -1,3 +1,3 @@\n a\n-b\n+mended\n c\n"
ROCM = """\
Metadata-Version: 2.1
Name: rocm
Version: 7.2.4
Provides-Extra: libraries
Provides-Extra: devel
Requires-Dist: rocm-sdk-core==7.2.4
Requires-Dist: rocm-sdk-libraries-gfx94x-dcgpu==7.2.4; extra == "libraries"
Requires-Dist: rocm-sdk-devel==7.2.4; extra == "devel"
"""
ROCM_BACKEND = """\
import zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{folder}/rocm-7.2.4-py3-none-any.whl", "w") as wheel:
        for name, text in {"METADATA": open("METADATA").read(), "WHEEL": "Wheel-Version: 1.0", "RECORD": ""}.items():
            wheel.writestr(f"rocm-7.2.4.dist-info/{name}", text)
    return "rocm-7.2.4-py3-none-any.whl"
"""


def make_upstreams(root, release):
    pinned = commit(root / "apex", {"setup.py": "", "version.txt": "1.9.0", "notes.txt": "a\nb\nc\n"})
    row = f"ubuntu|pytorch|apex|master|{pinned}|{(root / 'apex').as_uri()}\n"
    commit(root / "pytorch", {"related_commits": row}, branch="release/2.9")
    index = Index(root / "index" / "gfx94X-dcgpu")
    index.add("torch", "2.9.1+rocm7.2.4", requires=["rocm[libraries]==7.2.4", "general"])
    for name in ("core", "devel", "libraries-gfx94x-dcgpu"):
        index.add(f"rocm-sdk-{name}", "7.2.4")
    for name in ("a-tool", "general"):
        (index if release == "39e3743" else Index(root / "default-index")).add(name, "1.0")
    (root / "default-index").mkdir(exist_ok=True)
    files = {
        "PKG-INFO": ROCM.partition("Provides")[0] if release == "39e3743" else ROCM,  # that release built it to ask
        "METADATA": ROCM,
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": ROCM_BACKEND,
    }
    packed = io.BytesIO()
    stream = gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=0, mtime=0)
    with stream, tarfile.open(fileobj=stream, mode="w|", format=tarfile.USTAR_FORMAT) as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"rocm-7.2.4/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    link = '<a href="rocm-7.2.4.tar.gz">rocm-7.2.4.tar.gz</a>'
    write_files(index.folder / "rocm", {"rocm-7.2.4.tar.gz": packed.getvalue(), "index.html": link})
    settings = SETTINGS.replace(ROOT, str(root))
    write_files(root / "home", {"apex-wheels.toml": settings, "patches/apex/0001-mend.patch": PATCH})


def store(release):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        make_upstreams(root, release.name)
        env = os.environ | {
            "PYTHONPATH": str(release / "sessions"),
            "APEX_WHEELS_CACHE": str(root / "cache"),
            "UV_DEFAULT_INDEX": (root / "default-index").as_uri(),
            "GIT_ALLOW_PROTOCOL": "file",
        }
        program = [sys.executable, "-c", "from apex_wheels.cli.program import main; main()"]
        for task in ("lock", "patch"):
            subprocess.run([*program, task], cwd=root / "home", env=env, check=True)
        work = root / "home" / ".work"
        files = {"lock.json": work / "lock.json", "tree-state.json": work / "src/apex-release2.9/.git/apex-wheels.json"}
        texts = {stored: path.read_text().replace(name, ROOT) for stored, path in files.items()}
        write_files(STORED / release.name, texts)


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
