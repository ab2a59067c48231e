"""One file name must mean one set of bytes, so BUILD_REVISION rises whenever this tool starts to build differently.

revisions/N.txt describes how revision N builds: the commands that the compilers receive, the build's variables and the
packed wheel. It leaves out all that depends on this machine, its Python or its setuptools.
"""

import difflib
import hashlib
import json
import re
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from apex_wheels.compile.standalone import passes
from apex_wheels.plan.inputs import BUILD_REVISION
from apex_wheels.projects.base import shipped_source
from apex_wheels.toolchains import TOOLCHAINS
from apex_wheels.toolchains.base import CompileRequest
from tests.support.conda_channel import locked_with, logging_compiler, small_channel
from tests.support.world import REPOSITORY, SETUP_PY, write_files

RECORD = Path(__file__).with_name("revisions") / f"{BUILD_REVISION}.txt"
ADVICE = f"""\
The compiler commands or the packing differ from those of build revision {BUILD_REVISION}, as shown above.
A wheel with new bytes could get the name of one that is already published.

  1. Raise BUILD_REVISION in sessions/apex_wheels/plan/inputs.py.
  2. Run this test again. It writes the new revision's record; commit that.

If revision {BUILD_REVISION} was never released, or only this test's own inputs changed, do not raise it.
Delete {RECORD} and run this test again.
"""
# Enough alike files for precompiled headers.
MORE_FILES = {f"csrc/more{number}.cpp": "#include <torch/extension.h>\n" for number in range(3)}
MORE_FILES |= {f"csrc/more{number}.cu": "#include <ATen/ATen.h>\n" for number in range(2)}
MORE_SETUP = f"""\
import json
json.dump(dict(os.environ), open(os.environ["SEEN"], "w"))
ops["amp_C"] += {list(MORE_FILES)} if "MANY" in os.environ else []
flags["nvcc"] += ["-DROCM_WAVEFRONT_SIZE=32", "-march=native"]
"""
OWN_VARIABLES = re.compile(r"(?i)(LD_LIBRARY_)?PATH|HOME|USER|SEEN|STUB_LOG|APEX_WHEELS_.*|.*_PROXY|SSL_.*")
SETUPTOOLS_FIELDS = re.compile(r"^(Generator|Metadata-Version|Dynamic): .*\n", re.MULTILINE)


@pytest.mark.slow
def test_the_build_revision_is_raised_when_commands_or_packing_change(world, call):
    world.push({"setup.py": SETUP_PY.replace("# more", MORE_SETUP), **MORE_FILES})
    write_files(world.root, {"bin/g++": logging_compiler(world.root / "host.log", "g++ (machine) 13.1.0")})
    world.configure("compiler", jobs=2)
    world.configure("projects.apex.env", SEEN=str(world.root / "seen.json"), STUB_LOG=str(world.root / "device.log"))
    world.env["APEX_WHEELS_CACHE"] = str(world.root / "cache")
    pins = small_channel(world)
    lines = []

    def build(title, **env):
        _, said = world.start("build", env=locked_with(world, call, pins) | env).communicate()
        assert "compile passed" in said, said  # the audit is not asked: it expects more of apex than CMake can declare
        lines.extend([f"# {title}", *commands(world), *variables(world), ""])

    world.configure("build", debug_info=True, platform_tag="linux")
    build("The machine's compiler, with debug information", CXX=world.root / "bin/g++")
    world.configure("build", debug_info=False, platform_tag="manylinux")
    world.configure("projects.apex.env", MANY="1")
    build("The pinned compiler, with precompiled headers")
    lines += ["# Its wheel", *wheel_layout(world), ""]
    lines += ["# Its linker scripts", *linker_scripts(world), ""]
    del world.settings["projects"]["apex"]["env"]["MANY"]
    world.configure("projects.apex", builder="cmake", ops=[])
    build("A CMake recipe")
    lines += ["# Our files that some wheels ship", *shipped_files(), ""]
    lines += ["# Each vendor's compiler", *vendor_flags(world.root)]
    lines += [f"pass {name}: {[*passes.choosing(name), *passes.writing(name)]}" for name in ("gfx942", passes.HOST)]

    now = "\n".join(lines) + "\n"
    if not RECORD.exists():
        RECORD.write_text(now)
        raise AssertionError(f"Build revision {BUILD_REVISION} had no record. {RECORD} is now written; commit it.")
    changes = "".join(difflib.unified_diff(RECORD.read_text().splitlines(True), now.splitlines(True), n=0))
    assert not changes, f"{changes}\n{ADVICE}"


def anywhere(world, text):
    """The text as it is on every machine."""
    # The build is told a version that differs from the wheel's in its last part, the digest.
    version = re.escape(world.manifest()["wheel"]["version"].rpartition(".")[0]) + r"\.h\w+"
    for pattern, name in (
        (version.replace(r"\+", r"(\+|%2B)"), "<version>"),
        (rf" -[IL]({re.escape(sys.base_prefix)}|/usr)/\S*", ""),
        (r"/[^\s=:\"]*/(scratch|compilers|envs|sdks)/[0-9a-f]{16}", r"<\1>"),
        (rf"(?<==){re.escape(sys.base_prefix)}/include/\w[\w.]*", "<python>"),
        (re.escape(str(world.root)), "<world>"),
        (r"precompiled/[0-9a-f]{16}/twins/[0-9a-f]{16}", "<replica>"),
        (r"linux-\w+-cpython-3\d+|cpython-3\d+-\w+-linux-gnu|cp3\d+|python3\.\d+", "<abi>"),
        (r"(?<=linux_)(2_\d+_)?\w+", "<platform>"),
    ):
        text = re.sub(pattern, name, text)
    return text


def commands(world):
    host, device = world.root / "host.log", world.root / "device.log"
    started = [event for event in map(json.loads, device.read_text().splitlines()) if event["event"] == "start"]
    found = [f"hipcc {' '.join(event['arguments'])}" for event in started]
    not_the_projects = re.compile(r"-D__HIPCC__|/(tracer|children)\.c ")  # hipcc's own, and our preloaded libraries
    found += [f"g++ {line}" for line in host.read_text().splitlines() if not not_the_projects.search(line)]
    host.unlink()
    device.unlink()
    return sorted(re.sub(r"-ffile-prefix-map=\S*=", "map:", anywhere(world, command)) for command in found)


def variables(world):
    seen = json.loads((world.root / "seen.json").read_text())
    return [anywhere(world, f"{name}={seen[name]}") for name in sorted(seen) if not OWN_VARIABLES.fullmatch(name)]


def wheel_layout(world):
    with zipfile.ZipFile(world.wheel()) as wheel:
        for member in wheel.infolist():
            name = anywhere(world, member.filename)
            yield f"{name} {member.external_attr >> 16:o} {member.date_time} compression {member.compress_type}"
            if name.endswith((".so", "RECORD")):
                continue
            text = SETUPTOOLS_FIELDS.sub("", anywhere(world, wheel.read(member).decode()))
            text = re.sub(r'urn:uuid:[\w-]+|(?<=["@])3\.\d+\.\d+(?=")|[0-9a-f]{40}', "<varies>", text)
            if name.endswith(("METADATA", "WHEEL")):
                yield from (f"    {line}" for line in text.splitlines() if line)
            else:
                yield f"    sha256 {digest(text)}"


def shipped_files():
    projects = REPOSITORY / "sessions/apex_wheels/projects"
    for path in sorted(projects.glob("*/standalone/runtime/*.py")):
        yield f"{path.relative_to(projects)} {digest(shipped_source(path))}"
    yield f"rocm_init.py {digest((projects / 'pytorch/standalone/rocm_init.py').read_text())}"  # with its comments


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def linker_scripts(world):
    paths = (world.root / "cache").glob("compilers/*/lib/gcc/*/*/*")
    return sorted(f"{path.name}: {path.read_text().strip()}" for path in paths)


def vendor_flags(folder):
    """The small world has only one vendor's compiler, so each is also asked directly."""
    write_files(folder, {"site/nvidia/cublas/include/cublas.h": ""})
    sdk, torch = SimpleNamespace(version="13.0"), SimpleNamespace(folder=folder / "site/torch", hip="7.2")
    for toolchain in TOOLCHAINS:
        targets = [toolchain.example]
        request = CompileRequest(sdk, torch, targets, Path("g++"), ["<headers>"], folder, False, ["<maps>"])
        yield f"{toolchain.name}: {asdict(toolchain.device_compiler(request))} {toolchain.target_variables(targets)}"
