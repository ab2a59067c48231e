"""Which CPU files share a precompiled header, and that the real g++ has the last word on it."""

from types import SimpleNamespace

import pytest

from apex_wheels.compile.standalone.beginnings import choose_sources
from apex_wheels.compile.standalone.precompile import changes_nothing
from tests.support.world import write_files

TORCH = "#pragma once\n#ifdef SMALL_TORCH\nint small;\n#else\nint torch;\n#endif\n#define HAS_TORCH\n"
OWN_HEADER = '#pragma once\n#include "macros.h"\n#include <torch/torch.h>\nint own();\n'
MACROS = "#ifdef _WIN32\n#include <windows.h>\n#else\n#define API \\\n  extern\n#endif\n"
WITH_PYTHON = '#ifdef WITH_PYTHON\n#include <Python.h>\n#endif\n#include "cpu/own.h"\n'


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    write_files(tmp_path, {"torch/torch/torch.h": TORCH, "torch/Python.h": "#pragma once\nint python;\n"})
    write_files(tmp_path / "tree", {"cpu/own.h": OWN_HEADER, "cpu/macros.h": MACROS})
    monkeypatch.chdir(tmp_path / "tree")
    return tmp_path / "tree"


def test_small_extensions_share_one_although_each_reaches_torch_through_its_own_headers(tree, tmp_path):
    extensions = []
    for name in "abc":
        sources = {f"{name}.cpp": WITH_PYTHON, f"cpu/{name}.cpp": '#include "own.h"\n', f"{name}_first.cpp": "int x;\n"}
        write_files(tree, sources)
        flags = {"cxx": ["-O3", f"-DTORCH_EXTENSION_NAME={name}"]}
        extensions.append(
            SimpleNamespace(sources=sources, extra_compile_args=flags, define_macros=[("WITH_PYTHON", None)])
        )
    chosen = choose_sources(extensions, ["host"])
    assert chosen == {
        **{f"{name}.cpp": "#include <Python.h>\n#include <torch/torch.h>\n" for name in "abc"},
        **{f"cpu/{name}.cpp": "#include <torch/torch.h>\n" for name in "abc"},
    }
    command = ["g++", "-I../torch", "-DWITH_PYTHON"]
    assert all(changes_nothing(text, command, source, tmp_path) for source, text in chosen.items())
    assert not choose_sources(extensions[:2], ["host"])


@pytest.mark.parametrize(
    "first",
    ["#define SMALL_TORCH\n", "#ifndef HAS_TORCH\n#define EXTRA int extra;\n#endif\n", "#pragma pack(1)\n"],
)
def test_it_is_not_used_where_the_lines_before_torch_matter(tree, tmp_path, first):
    write_files(tree, {"a.cpp": f"{first}#include <torch/torch.h>\nEXTRA\n"})
    assert not changes_nothing("#include <torch/torch.h>\n", ["g++", "-I../torch"], "a.cpp", tmp_path)
