# /// script
# dependencies = [
#   "auditwheel>=6.4",
#   "filelock>=3.16",
#   "invoke>=2.2",
#   "jinja2>=3.1",
#   "junitparser>=4",
#   "msgpack>=1.0.5",
#   "nox>=2025.5.1",
#   "packaging>=26.1",
#   "patchelf>=0.17.2",
#   "platformdirs>=4",
#   "py-rattler>=0.28",
#   "pydantic>=2.12",
#   "pypi-simple>=1.8",
#   "requests>=2.32",
#   "rich>=14",
#   "rocm-bootstrap>=0.3",
#   "uv>=0.9.8",
#   "watchfiles>=1.1",
#   "wheel>=0.45",
#   "zstandard>=0.23",
# ]
# ///
import sys
from pathlib import Path

# A bare `nox` installs the dependencies above by itself, and takes the code from this checkout.
sys.path.insert(0, str(Path(__file__).parent / "sessions"))
sys.path.insert(0, str(Path(__file__).parent))

import development  # noqa: F401
from apex_wheels.cli.sessions import register

register()
