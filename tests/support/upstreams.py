"""Small stand-ins for AMD's index and for a hostile default index, and real installers to run against them."""

import io
import os
import shlex
import subprocess
import sys
import tarfile
import venv
from pathlib import Path
from urllib.parse import quote

from apex_wheels.system.uv import uv_program
from tests.support.results import make_wheel

HERE = "{}.{}".format(*sys.version_info)
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
ROCM = "7.10.0a20251124"
OLD_TORCH, NEW_TORCH = f"2.9.1+rocm{ROCM}", f"2.11.0+rocm{ROCM}"
OLD, NEW = "1.9.0+rocm.7.10.0.torch.2.9.1", "1.11.0+rocm.7.10.0.torch.2.11.0"
TORCH_BYTES = 2**21
DEVICES = {"gfx942": ["gfx942"], "gfx950": ["gfx950"], "gfx1200": ["gfx1200", "gfx12-0"], "gfx1201": ["gfx1201"]}
BACKEND = """\
import glob, shutil, os
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
"""


def offer(index, name, version, maker, *, sdist=False, files=None, **options):
    """List a file with no hash and no metadata file. Once installed, its payload says who made it."""
    folder = index / name.replace("_", "-")
    wheel = make_wheel(folder, name, version, payload=maker.encode(), files=files, **options)
    if sdist:
        members = {
            wheel.name: wheel.read_bytes(),
            "backend.py": BACKEND.encode(),
            "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        }
        with tarfile.open(folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for member, content in members.items():
                info = tarfile.TarInfo(f"{name}-{version}/{member}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        wheel.unlink()
    links = (f'<a href="{quote(path.name)}">{path.name}</a>' for path in folder.glob(f"{name}-*"))
    (folder / "index.html").write_text("\n".join(links))


def fill(folder):
    """`amd/`, and `pypi/` with a namesake of the same version for all that is in `amd/` and in our own index."""
    for maker in ("amd", "pypi"):
        index = folder / maker
        for torch in (OLD_TORCH, NEW_TORCH):
            needs = [f"rocm=={ROCM}", "numpy"]
            for chip, packs in DEVICES.items():
                needs += [f"amd-torch-device-{pack}=={torch}; extra == 'device-{chip}'" for pack in packs]
                for pack in packs:
                    offer(index, f"amd_torch_device_{pack.replace('-', '_')}", torch, maker)
            files = {"torch/version.py": b"hip = '7.10'", "torch/lib/large.bin": bytes(TORCH_BYTES)}
            extras = [f"device-{chip}" for chip in DEVICES]
            offer(index, "torch", torch, maker, requires=needs, extras=extras, files=files)
        offer(index, "rocm", ROCM, maker, requires=[f"rocm-sdk-core=={ROCM}"], sdist=maker == "amd")
        offer(index, "rocm_sdk_core", ROCM, maker)
        offer(index, "rocm_sdk_devel", ROCM, maker)
    offer(folder / "amd", "numpy", "1.0", "amd", tag="cp39-none-any")  # an old copy, for none of our Pythons
    general = [("numpy", "2.0"), ("cxxfilt", "0.3"), ("cxxfilt", "0.4rc1"), ("torch", "3"), ("rocm", "99")]
    for name, version in [*general, *(("apex", version) for version in ("0.9.10.dev0", "1.9.0", OLD, NEW, "99"))]:
        offer(folder / "pypi", name, version, "pypi")


def locked(url, torch=OLD_TORCH):
    """What a lock holds for a cell of this torch, in a run of several families."""
    pins = [f"{name}=={ROCM}" for name in ("rocm", "rocm-sdk-core", "rocm-sdk-devel")]
    pins += [f"torch=={torch} ; sys_platform == 'linux'", "numpy==2.0", "rocm-gone==1 ; python_version < '3.9'"]
    pins += [f"amd-torch-device-{pack}=={torch}" for packs in DEVICES.values() for pack in packs]
    return {"torch": torch, "rocm": ROCM, "index": f"{url}/amd/", "multi_arch": True, "pins": tuple(pins)}


def whole_set(apex=OLD, torch=OLD_TORCH):
    """What a right install leaves: each package's version and maker."""
    return {
        "apex": (apex, "us"),
        "torch": (torch, "amd"),
        "amd_torch_device_gfx942": (torch, "amd"),
        "rocm": (ROCM, "amd"),
        "rocm_sdk_core": (ROCM, "amd"),
        "numpy": ("2.0", "pypi"),
        "cxxfilt": ("0.3", "pypi"),
    }


def use_default_index(monkeypatch, url, cache):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    settings |= {"UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(cache), "UV_PYTHON_DOWNLOADS": "never", "PIP_RETRIES": "0"}
    for name, value in (settings | dict.fromkeys(["PIP_INDEX_URL", "UV_INDEX_URL"], url)).items():
        monkeypatch.setenv(name, value)


class Environment:
    """An empty virtual environment, in which `pip` and `uv` run as a user types them."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.site = folder, next(folder.glob("lib/*/site-packages"))

    def add_pip(self):
        """This environment's own pip, linked, since a copy takes seconds."""
        import pip

        for path in Path(pip.__file__).parents[1].glob("pip*"):
            if path.name == "pip" or path.name.startswith("pip-"):
                (self.site / path.name).symlink_to(path)

    def run(self, line, *, ok=True):
        errors = self.execute(line, ok=ok)
        return self.packages() if ok else errors

    def execute(self, line, *, ok=True):
        pip = shlex.join([sys.executable, "-m", "pip", "--python", str(self.folder)])
        script = f'pip() {{ {pip} "$@"; }}; uv() {{ {shlex.quote(uv_program())} "$@"; }}; {line}'
        settings = os.environ | dict.fromkeys(["VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"], str(self.folder))
        done = subprocess.run(script, shell=True, cwd=self.folder, env=settings, capture_output=True, text=True)
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done.stderr

    def packages(self):
        found = (path.stem.split("-") for path in self.site.glob("*.dist-info") if not path.is_symlink())
        return {name: (version, (self.site / name / "payload.bin").read_text()) for name, version in found}
