"""A project with no recipe, through the whole pipeline."""

import functools
import http.server
import json
import os
import re
import threading
import zipfile

import pytest

from apex_wheels.system.archives import metadata_of_wheel
from tests.support import binaries
from tests.support.extension import FILES, SETUP, with_setup, write_sdist
from tests.support.gpu_world import make_testable
from tests.support.world import commit, write_files

DOWNLOADING = """
import urllib.request
from setuptools.command.bdist_wheel import bdist_wheel

class Download(bdist_wheel):
    def run(self):
        if os.getenv("TINY_FORCE_BUILD", "FALSE") == "TRUE":
            return super().run()
        os.makedirs(self.dist_dir, exist_ok=True)
        urllib.request.urlretrieve("{url}", os.path.join(self.dist_dir, "tiny_ext-2.1.2-py3-none-linux_x86_64.whl"))

commands["bdist_wheel"] = Download
"""
AFTER_THE_BUILD = """
import shutil, subprocess

class Build(BuildExtension):
    def run(self):
        super().run()
        subprocess.run(["strip", "--remove-section=.comment", self.get_ext_fullpath("tiny_ext._C")], check=True)
        shutil.copy("vendor.bin", os.path.join(self.build_lib, "tiny_ext", "libvendor.so"))

commands["build_ext"] = Build
"""


def result(world):
    return world.result() / "tiny_ext"


def manifest(world):
    return json.loads((result(world) / "manifest.json").read_text())


@pytest.mark.slow
def test_an_sdist_is_built_tested_and_staged_with_no_settings_but_never_released(world, call):
    make_testable(world)
    write_sdist(world.home / "tiny.tar.gz")
    gpu = {"STAND_IN_GPU": "gfx942"}
    assert "can be staged but never released" in world.run("build", "--project", "tiny.tar.gz", env=gpu).said
    (wheel,) = result(world).glob("*.whl")
    assert wheel.name.startswith("tiny_ext-2.1.2+rocm")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("METADATA"))
    assert b"Requires-Dist: torch==2.9.1+rocm7.2.4" in metadata
    checks = json.loads((result(world) / "smoke.json").read_text())["checks"]
    assert {"name": "tiny_ext imports", "outcome": "passed"}.items() <= next(
        check for check in checks if "imports" in check["name"]
    ).items()
    assert "its recipe has no checks" in call("status", "--project", "Tiny-Ext", code=None)

    world.configure(("families", "gfx94X-dcgpu"), test=False)
    assert "its recipe has no checks" in call("publish", "--dev", "--allow-untested", code=3)
    call("publish", "--dev", "--staging", "--project", "tiny_ext")
    assert list((world.home / ".work" / "index").rglob(wheel.name))

    # The printed recipe gives the same wheel, and with a check it is released.
    call("recipe", "tiny.tar.gz")
    recipe = call.stdout + 'smoke.checks.version = "import tiny_ext; assert tiny_ext.__version__"\n'
    world.configure(("families", "gfx94X-dcgpu"), test=True)
    with (world.home / "apex-wheels.toml").open("a") as settings:
        settings.write(recipe)
    assert "the wheel is reused" in world.run("build", "--project", "tiny_ext", env=gpu).said
    assert [each["wheel"] for each in call.json("publish", "--dev")["published"]] == [wheel.name]


@pytest.mark.slow
def test_a_patch_is_made_with_the_patch_commands(world, call):
    write_sdist(world.home / "tiny.tar.gz", FILES | {"csrc/kernel.cu": "#error not for ROCm\n"})
    call("patch", "--project", "tiny.tar.gz")
    commit(world.home / ".work" / "src" / "tiny_ext-release2.9", FILES, "Compile for ROCm")
    assert "patches/tiny_ext/0001-Compile-for-ROCm.patch" in call(
        "save-patches", "--project", "tiny_ext", "--series", "tiny_ext"
    )
    call("build", "--project", "tiny.tar.gz")
    assert [patch["outcome"] for patch in manifest(world)["patches"]] == ["applied"]


@pytest.mark.slow
def test_a_downloaded_wheel_is_not_passed_off_as_ours(world, call):
    library = binaries.library(binaries.defining("older"))
    world.index.add("tiny-ext", "2.0", {"tiny_ext/_C.so": library})
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=world.index.folder / "tiny-ext")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/tiny_ext-2.0-py3-none-any.whl"
        write_files(world.home / "tiny", with_setup(DOWNLOADING.format(url=url)))
        call("build", "--project", "tiny")
        assert not asked

        world.configure("projects.tiny_ext", distribution="tiny-ext", origin="tiny", pin="folder")
        said = call("build", "--project", "tiny_ext", code=1)
        server.shutdown()
    assert asked and "holds tiny_ext/_C.so, which this build did not link" in said
    assert 'env.TINY_FORCE_BUILD = "TRUE"' in said and not list(result(world).glob("*.whl"))


@pytest.mark.slow
def test_a_library_from_elsewhere_needs_the_recipes_leave_and_a_stripped_one_does_not(world, call):
    files = with_setup(AFTER_THE_BUILD) | {"vendor.bin": binaries.library(binaries.defining("vendor"))}
    write_files(world.home / "tiny", files)
    assert "holds tiny_ext/libvendor.so, which" in call("build", "--project", "tiny", code=1)
    recipe = call.json("recipe", "tiny")["projects"]["tiny_ext"]
    world.configure("projects.tiny_ext", **recipe, ready_made_libraries=["*/libvendor.so"])
    call("build", "--project", "tiny")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (('os.getenv("FORCE_CUDA", "0") == "1"', 'os.path.exists("/no/gpu")'), "Stopped before compiling"),
        (("# more", 'PACKAGE_NAME += "-rocm"'), "builds a wheel of Tiny-Ext-rocm, not of tiny"),
        (("# more", 'raise RuntimeError("No HIP GPUs are available")'), "tries to use a GPU"),
    ],
)
def test_a_build_that_would_be_in_vain_compiles_nothing(world, call, change, complaint):
    write_files(world.home / "tiny", FILES | {"setup.py": SETUP.replace(*change)})
    assert complaint in call("build", "--project", "tiny", code=1)
    (log,) = world.result().glob("*/logs/compile.log")
    assert "compiled {" not in log.read_text()


@pytest.mark.slow
def test_a_recipe_that_lacks_the_switch_is_told_of_it(world, call):
    commit(world.root / "tiny", FILES, branch="main")
    world.configure("projects.tiny_ext", distribution="tiny-ext", origin=(world.root / "tiny").as_uri())
    assert 'set env.FORCE_CUDA = "1" under [projects.tiny_ext]' in call("build", "--project", "tiny_ext", code=1)


@pytest.mark.slow
def test_the_projects_metadata_outranks_a_stray_version_file(world, call):
    commit(world.root / "tiny", FILES | {"version.txt": "9.9"}, branch="main")
    call("build", "--project", (world.root / "tiny").as_uri())
    built = manifest(world)
    assert built["wheel"]["version"].startswith("2.1.2+") and built["sources"]["tiny_ext"]["chosen_by"] == "user"
    assert [name.partition(".")[0] for name in built["ops"]["gpu_libraries"]] == ["tiny_ext/_C"]


PURE = {
    "setup.py": "from setuptools import setup\n"
    "setup(name='tiny', version='1.0', packages=['tiny'], install_requires=['torch>=2'], package_data={'': ['*.cu']})",
    "tiny/__init__.py": "import torch\n",
    "tiny/compiled_on_first_use.cu": "",
}


@pytest.mark.slow
def test_a_pure_python_project_keeps_its_tag_and_requirements_unless_it_skipped_its_kernels(world, call):
    write_files(world.home / "tiny", PURE)
    world.configure("build", version_style="therock")
    call("build", "--project", "./tiny")
    (wheel,) = (world.result() / "tiny").glob("*-py3-none-any.whl")
    assert ".torch.2.9.1." in wheel.name, "the short version would give every cell's wheel the same name"
    assert re.findall(rb"Requires-Dist: (.*)", metadata_of_wheel(wheel)) == [b"torch>=2"]

    write_files(world.home / "tiny", {"csrc/kernel.cu": ""})
    assert "GPU sources such as csrc/kernel.cu" in call("build", "--project", "./tiny", code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("when", "code"), [("True", 2), ("'bdist_wheel' in os.sys.argv", 1)])
def test_a_torch_that_only_the_build_names_is_not_overwritten(world, call, when, code):
    """The lock leaves the cell out if the backend tells it in time. Otherwise the finished wheel is refused."""
    requires = f"install_requires=['torch>=2.10'] if {when} else []"
    setup = SETUP.replace("cmdclass=commands", f"cmdclass=commands, {requires}")
    write_files(world.home / "tiny", FILES | {"setup.py": setup})
    said = call("build", "--project", "./tiny", code=code)
    assert re.search(r"requires torch>=2\.10, and th(e|is) cell has torch 2\.9\.1", said)


@pytest.mark.slow
def test_a_missing_program_or_header_gets_the_hint_that_fits(world, call):
    write_files(world.root / "bin", {"protoc": "#!/bin/sh\n"})
    path = {"PATH": f"{world.root / 'bin'}:{os.environ['PATH']}"}
    files = with_setup("import subprocess; subprocess.run(['protoc'])")
    write_files(world.home / "tiny", files | {"csrc/module.cpp": "#include <lib/far.h>\n", "vendor/lib/far.h": ""})
    assert "does not see this machine's protoc" in call("build", "--project", "./tiny", code=1, env=path)
    recipe = call.json("recipe", "./tiny")["projects"]["tiny_ext"]
    world.configure("projects.tiny_ext", **recipe, programs=["proto*"])
    assert 'Add "-Ivendor/" to host_flags' in call("build", "--project", "tiny_ext", code=1, env=path)
    world.configure("projects.tiny_ext", host_flags=["-Ivendor/"])
    call("build", "--project", "tiny_ext", env=path)


@pytest.mark.slow
def test_an_extension_that_links_to_another_waits_for_it_and_finds_it_when_installed(world, call):
    more = """
from setuptools import Extension
BuildExtension.get_ext_filename = lambda _, name: name.replace(".", "/") + ".so"
extensions[0].sources.append("csrc/user.cpp")
extensions[0].extra_link_args += ["-Lbuilt/tiny_ext", "-lcore"]
extensions.insert(0, Extension("tiny_ext.libcore", ["csrc/core.cpp"]))
"""
    files = with_setup(more) | {
        "setup.cfg": "[build]\nbuild_lib = built\n",
        "csrc/core.cpp": "int core() { return 1; }\n",
        "csrc/user.cpp": "int core();\nint user() { return core(); }\n",
    }
    write_files(world.home / "tiny", files)
    call("build", "--project", "./tiny")
    libraries = json.loads((result(world) / "audit.json").read_text())["libraries"]
    assert "libcore.so" in libraries[0]["needed"] and libraries[0]["runpath"] == ["$ORIGIN"]


@pytest.mark.slow
def test_a_relative_include_folder_is_found(world, call):
    files = with_setup("extensions[0].include_dirs.append('vendor')")
    write_files(world.home / "tiny", files | {"csrc/module.cpp": "#include <far.h>\n", "vendor/far.h": ""})
    call("build", "--project", "./tiny")
