"""Each decision has one owner, so a new vendor, source of torch or project takes one file and at most one line."""

import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from apex_wheels.system.workspace import PACKAGE
from tests.support.world import PYTHON, REPOSITORY, write_files
from tests.support.world_index import torch_files

ADDITIONS = REPOSITORY / "tests" / "support" / "additions"
SHIPPED = "projects/apex/standalone/"  # runs in the user's Python, without this tool
# Each question, as code would ask it, and where it may be asked.
QUESTIONS = {
    "which vendor": (
        r'[=!]= "(rocm|cuda)"|startswith\(\(?"(sm_|gfx")|isinstance\(.*(Rocm|Cuda)\)',
        ("toolchains/", SHIPPED),
    ),
    "which torch": (r"\.from_source\b|(packages|environment)\.installed\b", ("plan/torch_sources/",)),
    "which project": (r'[=!]= "(apex|pytorch)"|isinstance\(.*(Apex|PyTorch)\)', ("projects/",)),
    "what became of it": (r"SmokeRecord\.read\(|\.stages\[", ("records/",)),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_only_its_owner_asks(question):
    pattern, owners = QUESTIONS[question]
    names = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}
    assert {name for name in names if not name.startswith(owners)} == set()


@pytest.mark.slow
def test_a_new_vendor_source_of_torch_and_project_build_a_wheel_together(world):
    tool = shutil.copytree(PACKAGE, world.root / "tool" / "sessions" / "apex_wheels")
    shutil.copy(REPOSITORY / "pyproject.toml", world.root / "tool")

    def register(package, module, table, name):
        registry = tool / package / "__init__.py"
        text, count = re.subn(rf"\n{table} = \(", rf'\g<0>"{module}:{name}", ', registry.read_text())
        assert count == 1
        shutil.copy(ADDITIONS / f"{module}.py", tool / package)
        registry.write_text(text)

    register("toolchains", "acme", "_VENDORS", "Acme")
    register("plan/torch_sources", "named_python", "_SOURCES", "FromNamedPython")
    recipe = f'distribution = "apex"\norigin = "{world.apex.as_uri()}"\nbuild_options = ["--cuda_ext"]\n'
    (tool / "projects" / "fork.toml").write_text(f"[projects.fork]\n{recipe}ops = ['amp_C']\n")

    venv, sdk = world.root / "venv", world.root / "sdk"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    torch = torch_files("2.9.1+acme3") | {
        "torch-2.9.1+acme3.dist-info/METADATA": "Name: torch\nVersion: 2.9.1+acme3\n",
        "tools.pth": sysconfig.get_path("purelib"),
    }
    torch["torch/version.py"] += "acme = '3.1'\n"
    write_files(venv / "lib" / f"python{PYTHON}" / "site-packages", torch)
    code = 'static const char targets[] __attribute__((used, section(".acme_code"))) = TARGETS;\n'
    write_files(sdk, {"bin/acmecc": '#!/bin/sh\nexec g++ -x c++ "$@"\n', "include/acme.h": code})
    world.configure("families.roadrunner", targets=["acme1", "acme2"])
    path = f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"
    world.env |= {"PYTHONPATH": str(tool.parent), "PATH": path}
    world.env |= {"ACME_HOME": str(sdk), "TORCH_PYTHON": str(venv / "bin" / "python")}

    (built,) = world.json("build", "--project", "fork", "--gfx", "roadrunner")
    report = world.json("audit", built["wheel"])
    assert (report["toolchain"], report["targets"]) == ("acme", ["acme1", "acme2"])
    assert "+acme.3.1.0" in report["wheel"]
    assert world.json("publish", "--dev", "--staging")["published"][0]["project"] == "fork"
