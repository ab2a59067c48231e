"""A module that setup.py leaves out is found even if only a later call imports it."""

import pytest

from apex_wheels.package.left_out import refuse_left_out_modules
from apex_wheels.system.errors import StageFailed
from tests.support.world import write_files


def check(folder, code, root="."):
    shipped = {"pkg/__init__.py": "", "pkg/api/__init__.py": code, "pkg/_C.cpython-311-x86_64-linux-gnu.so": ""}
    left_out = dict.fromkeys(["pkg/tools/shapes.py", "pkg/tests/data.py", "pkg/_C.py", "other/__init__.py"], "")
    write_files(folder / "source" / root, shipped | left_out)
    write_files(folder / "wheel", shipped)
    refuse_left_out_modules(folder / "source", folder / "wheel")


@pytest.mark.parametrize("root", [".", "src"])
@pytest.mark.parametrize("line", ["import pkg.tools.shapes", "from ..tools import shapes", "from .. import tools"])
def test_it_is_refused_by_name(tmp_path, line, root):
    with pytest.raises(StageFailed, match=r"pkg\.tools.*, at pkg/api/__init__.py:2"):
        check(tmp_path, f"def area():\n    {line}\n", root)


@pytest.mark.parametrize(
    "code",
    [
        "try:\n    import pkg.tools\nexcept ImportError:\n    pass",
        "if TYPE_CHECKING:\n    import pkg.tools",
        "from pkg import _C, tests, a_function",
        "import other, pkg.made_on_first_use",
        "from .... import far",
    ],
)
def test_what_may_be_absent_is_let_through(tmp_path, code):
    check(tmp_path, code)


def test_a_test_for_the_gpu_is_no_guard(tmp_path):
    with pytest.raises(StageFailed, match=r"pkg\.tools"):
        check(tmp_path, "if torch.cuda.is_available():\n    import pkg.tools")
