"""The torch and the SDK that are installed on this machine, as in a container of AMD's."""

from pathlib import Path

from packaging.version import Version

from apex_wheels.plan.config import Config
from apex_wheels.plan.packages import in_branch
from apex_wheels.plan.torch_sources.base import Contents, LockRequest, ReadyMade
from apex_wheels.plan.torch_sources.index import pin_general, with_triton_hint
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.records.lock import FROM_SOURCE, Packages
from apex_wheels.records.settings import NIGHTLY
from apex_wheels.system.environments import create_environment, put_behind
from apex_wheels.system.errors import NotReady, StageFailed
from apex_wheels.system.interpreters import Interpreter, find_python
from apex_wheels.system.uv import install_wheels
from apex_wheels.system.versions import major_minor, parse_version


class FromMachine(ReadyMade):
    covers_matrix = False
    preinstalled = True
    installs_pins = False

    @staticmethod
    def is_chosen_by(config: Config) -> bool:
        return config.environment.installed

    @staticmethod
    def is_locked_in(packages: Packages) -> bool:
        return packages.installed

    @property
    def location(self) -> str:
        return "installed"

    @staticmethod
    def find_python(version: str) -> Interpreter:
        return find_python(version, with_torch=True)

    @staticmethod
    def default_branch(config: Config, python: str) -> str | None:
        torch = FromMachine.find_python(python).torch
        assert torch is not None
        release = "release/{}.{}".format(*major_minor(torch.version))
        return NIGHTLY if Version(torch.version).is_devrelease or release not in config.torch else release

    @staticmethod
    def lock(request: LockRequest) -> Packages:
        cell = request.cell
        python = request.memo(("python", cell.python), lambda: FromMachine.find_python(cell.python))
        assert python.torch is not None
        if not in_branch(parse_version(python.torch.version, "torch's version"), cell.torch):
            raise StageFailed(
                f"{python.executable} has torch {python.torch.version}, which is not {cell.torch}.",
                "Name its branch with --torch.",
            )
        return Packages(torch=python.torch.version, installed=True, tools=request.tools)

    @staticmethod
    def lock_without_torch(request: LockRequest) -> Packages:
        """The machine's Triton must be the pinned one, or the default index must have that."""
        python = request.memo(("bare python", request.cell.python), lambda: find_python(request.cell.python))
        triton, present = request.triton, python.installed(TRITON)
        if triton and not (present and triton.allows(parse_version(present, "The installed Triton"))):
            try:
                pin_general(request, [f"{TRITON}=={triton.version}"])
            except NotReady as error:
                raise with_triton_hint(error) from None
        return Packages(torch=FROM_SOURCE, triton=triton and triton.version, installed=True, tools=request.tools)

    def install(
        self, config: Config, cache: Path, base: Interpreter, folder: Path, contents: Contents, log: Path | None
    ) -> Path:
        """The installed packages lie behind the new environment's own, so an apex or a torch among them is hidden."""
        python = create_environment(base.executable, folder, log)
        put_behind(folder, base.minor, "installed", base.site_packages)
        if contents.wheels:
            install_wheels(python, contents.wheels, log=log)
        return python
