"""A small world for the whole pipeline: real git, uv, setuptools, ninja and g++; stand-ins for torch and hipcc."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.world_index import PYTHON, Index

REPOSITORY = Path(__file__).parents[2]
CELL = f"{PYTHON}-release2.9-gfx94X-dcgpu"
SETUP_PY = """\
import os, sys
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

flags = {"cxx": ["-O1", "-g", "-std=c++17"], "nvcc": ["-O1", "-std=c++17"]}
ops = {"amp_C": ["csrc/amp_C.cpp", "csrc/adam.cu"], "fused_layer_norm_cuda": ["csrc/norm.cu"]}
# more
for name, files in ops.items():  # in place of PYBIND11_MODULE, unless a source has that
    with open(max(files, key=lambda file: file.endswith(".cu")), "a") as source:
        source.write(f'''
extern "C" void* define_module(void*) __asm__("PyModuleDef_Init");
static const void* module_of_{name}[16] = {{(void*)1, 0, 0, 0, 0, "{name}"}};
extern "C" __attribute__((weak)) void* PyInit_{name}() {{ return define_module(module_of_{name}); }}
''')
wanted = "--cuda_ext" in sys.argv
sys.argv = [word for word in sys.argv if word not in ("--cpp_ext", "--cuda_ext")]
setup(
    name="apex",
    version=os.environ.get("BUILD_VERSION", "0"),
    packages=["apex"],
    ext_modules=[CUDAExtension(name, files, extra_compile_args=flags) for name, files in ops.items() if wanted],
    cmdclass={"build_ext": BuildExtension},
)
"""
APEX_FILES = {
    "setup.py": SETUP_PY,
    "version.txt": "1.9.0\n",
    "apex/__init__.py": "",
    "csrc/amp_C.cpp": "#include <torch/extension.h>\nlong amp() { return c10_answer() + PY_MINOR_VERSION; }\n",
    "csrc/adam.cu": '#include <ATen/ATen.h>\n#include "shim.h"\nint adam() { return STEP + TORCH_ANSWER; }\n',
    "csrc/norm.cu": "const char* norm() { return __FILE__; }\n",
    "csrc/shim.h": "#ifdef __HIP_DEVICE_COMPILE__\n#define STEP 1\n#else\n#define STEP 0\n#endif\n",
    "notes.txt": "".join(f"line {number}\n" for number in range(1, 41)),
    "tests/L0/run_test.py": "",
}


def git(folder, *arguments, date="2026-01-01T00:00:00Z"):
    identity = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in
                (("NAME", "test"), ("EMAIL", "test@invalid"), ("DATE", date))}  # fmt: skip
    command = ["git", "-C", folder, *arguments]
    return subprocess.check_output(command, env=os.environ | identity, text=True).strip()


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if path.read_bytes().startswith(b"#!"):
            path.chmod(0o755)


def commit(folder, files, message="Change", branch=None, **when):
    """Commit files to a repository, which is made if need be. Returns the commit."""
    if not (folder / ".git").exists():
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "-q", "-b", branch or "master")
        git(folder, "config", "uploadpack.allowFilter", "true")
    elif branch:
        git(folder, "checkout", "-q", *([] if git(folder, "branch", "--list", branch) else ["-b"]), branch)
    write_files(folder, files)
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", message, **when)
    return git(folder, "rev-parse", "HEAD")


def _toml(table, path=()):
    plain = {key: value for key, value in table.items() if not isinstance(value, dict)}
    text = f"[{'.'.join(map(json.dumps, path))}]\n" if path else ""
    text += "".join(f"{json.dumps(key)} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in plain.items())
    return text + "".join(_toml(value, (*path, key)) for key, value in table.items() if isinstance(value, dict))


class World:
    """`home` is the user's folder. `apex` and `pytorch` are the origins, and `index` serves every family."""

    def __init__(self, root, shared):
        self.root, self.home = root, root / "home"
        self.apex, self.pytorch, self.index = root / "apex", root / "pytorch", Index(root / "index" / "gfx94X-dcgpu")
        self.home.mkdir()
        (root / "default-index").mkdir()
        self.index.add_tools()
        self.index.add_torch()
        self.index.add_rocm()
        for family in ("gfx950-dcgpu", "gfx120X-all", "dcgpu-all"):
            self.index.folder.with_name(family).symlink_to(self.index.folder)
        self.push(APEX_FILES, "Start")
        self.env = {
            "PYTHONPATH": str(REPOSITORY / "sessions"),
            "UV_CACHE_DIR": str(shared / "uv"),
            "UV_DEFAULT_INDEX": (root / "default-index").as_uri(),
        }
        self.settings = {}
        self.configure("matrix", torch=["release/2.9"], pythons=[PYTHON], families=["gfx94X-dcgpu"])
        self.configure("indexes.per-family", url=f"{(root / 'index').as_uri()}/{{family}}/", public=True)
        self.configure("indexes.multi-arch", url=self.index.folder.as_uri(), public=True)
        self.configure("environment", tools=["build-tools", "ninja"])
        self.configure("compiler", cache="none")
        self.configure("projects.pytorch", origin=self.pytorch.as_uri(), nightly_origin=self.pytorch.as_uri())
        self.configure("projects.apex", origin=self.apex.as_uri(), requires=[])
        self.configure("projects.apex.smoke", test_requires=[])

    def configure(self, section, **values):
        """Change a table of apex-wheels.toml. `section` is dotted, or a tuple."""
        table = self.settings
        for key in section.split(".") if isinstance(section, str) else section:
            table = table.setdefault(key, {})
        table.update(values)
        (self.home / "apex-wheels.toml").write_text(_toml(self.settings))

    def push(self, files, message="Change", pin=True, **when):
        """A new apex commit, which release/2.9 then pins."""
        pushed = commit(self.apex, files, message, **when)
        if pin:
            self.pin(pushed)
        return pushed

    def pin(self, apex_commit, branch="release/2.9"):
        rows = [f"{os}|pytorch|apex|master|{apex_commit}|{self.apex.as_uri()}\n" for os in ("ubuntu", "centos")]
        return commit(self.pytorch, {"related_commits": "".join(rows)}, "Pin apex", branch)

    def start(self, *arguments, env=None, nox=False, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
        noxfile = ["-m", "nox", "-f", REPOSITORY / "noxfile.py"]
        program = noxfile if nox else ["-c", "from apex_wheels.cli.program import main; main()"]
        return subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            cwd=self.home,
            env=os.environ | self.env | {name: str(value) for name, value in (env or {}).items()},
            stdout=stdout,
            stderr=stderr,
            text=True,
        )

    def run(self, *arguments, code=0, **options):
        """Run `apex-wheels ARGUMENTS` (or nox) and insist on its exit code. `.said` holds both streams."""
        child = self.start(*arguments, **options)
        stdout, stderr = child.communicate(timeout=600)
        result = subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)
        result.said = stdout + stderr
        assert child.returncode == code, f"exit code {child.returncode}:\n{result.said}"
        assert "Traceback" not in result.said or "backend failed" in result.said, result.said
        return result

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def result(self, cell=CELL, work=".work"):
        return self.home / work / "dist" / cell

    def manifest(self, cell=CELL, work=".work"):
        return json.loads((self.result(cell, work) / "manifest.json").read_text())

    def wheel(self, cell=CELL, work=".work"):
        (wheel,) = self.result(cell, work).glob("*.whl")
        return wheel

    @property
    def tree(self):
        return self.home / ".work" / "src" / "apex-release2.9"


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
