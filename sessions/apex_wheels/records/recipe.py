"""A project as data: where it comes from, how it is built, and what its wheel must hold."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from packaging.utils import canonicalize_name
from pydantic import Field, StringConstraints, model_validator

from apex_wheels.projects import project_named
from apex_wheels.records.settings import VersionText
from apex_wheels.records.smoke_spec import SmokeSpec, Variables, is_variable_name
from apex_wheels.system.model import Model, Name, RequirementLine, TreePath, Url
from apex_wheels.toolchains import Toolchain

DEFAULT_REF = "master"  # an origin without it gives its own default branch
Sha256 = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]


class Recipe(Model):
    distribution: Name
    # A git repository, an sdist, or with `pin = "folder"` a folder. Empty: the sdist on the default index.
    origin: Url = ""
    version: VersionText | None = None  # of that sdist. None: the newest at the time of the lock
    subdirectory: TreePath | None = None  # of the tree, where the project lies
    sha256: Sha256 | None = None  # of the sdist
    # related-commits: the row of ROCm/pytorch's file; torch-branch: the cell's own branch; ref: always `ref`.
    # folder: `origin` as it lies on the disk, uncommitted edits included.
    pin: Literal["related-commits", "torch-branch", "ref", "folder"] = "ref"
    ref: str = DEFAULT_REF  # also what nightly takes. A pattern such as "v2.*" means its newest tag
    nightly_origin: Url | None = None
    cuda_origin: Url | None = None
    triton_origin: Url | None = None  # of the Triton that PyTorch's tree pins; empty: torch does not require it
    shallow: bool = False  # fetch no history
    submodules: bool = False
    series: tuple[Name, ...] = ()
    # torch: the cell's torch converts the tree. script: the tree's own `hipify_script` does.
    hipify: Literal["torch", "script", "none"] = "torch"
    hipify_script: TreePath = "tools/amd_build/build_amd.py"
    builder: Literal["extensions", "cmake"] = "extensions"  # extensions: torch.utils.cpp_extension
    requires: tuple[RequirementLine, ...] = ()
    build_options: tuple[str, ...] = ()
    config_settings: dict[str, str | tuple[str, ...]] = Field(default_factory=dict)  # for the build backend
    programs: tuple[str, ...] = ()  # patterns for further programs of this machine that the build may run
    needs: tuple[Name, ...] = ()  # sibling projects that it needs although its metadata does not say so
    env: Variables = Field(default_factory=dict)  # may hold {version}, {local}, {sdk} and {targets}
    version_file: TreePath = "version.txt"
    pairs_with_torch: str | None = None  # the start of the version that a torch release must pin: "1.{minor}"
    version_variables: tuple[str, ...] = ("BUILD_VERSION",)
    ops: tuple[Name, ...] = ()  # prebuilt by default, and required of every wheel that is not JIT-only
    optional_ops: tuple[Name, ...] = ()  # prebuilt by default too, where the tree has them
    mends: bool = True  # the wheel corrects the project's known faults, where the project has such mends
    host_flags: tuple[str, ...] = ()  # added when compiling CPU code
    device_flags: tuple[str, ...] = ()  # added when compiling GPU code
    add_requirements: tuple[RequirementLine, ...] = ()  # what the project imports and does not declare
    drop_requirements: tuple[str, ...] = ()  # patterns of packages that the wheel no longer requires
    jit_loader: bool = False  # a tree with op_builder/ loads its ops as ROCm/apex does
    # Flags for a newer CPU that its build may use, such as "-mavx2" or "-mavx512*". All others are dropped.
    cpu_flags: tuple[str, ...] = ()
    # Shell-style patterns, for the audit.
    contents: tuple[str, ...] = ()  # each must match a file of the wheel
    gpu_libraries: tuple[str, ...] | None = None  # each must match a library that holds GPU code
    ready_made_libraries: tuple[str, ...] = ()  # may be in the wheel though the build did not link them
    host_libraries: tuple[str, ...] = ()  # what the wheel may need of the user's machine
    required_libraries: tuple[str, ...] = ()  # each must match a library that the wheel links to
    empty_kernels: tuple[str, ...] = ()  # kernels and GPU functions that may do nothing
    partial_targets: bool = False  # some kernels are for only some of the targets, on purpose
    tests: tuple[TreePath, ...] = ()  # paths of the tree that travel with the wheel to the runner
    smoke: SmokeSpec = SmokeSpec()

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.ops and self.builder == "cmake":
            raise ValueError('`ops` needs builder = "extensions"; name the libraries in `gpu_libraries` instead')
        for name in self.version_variables:
            if not is_variable_name(name):
                raise ValueError(f"`version_variables` takes names of variables, and {name!r} is not one")
        if self.pairs_with_torch and not re.match(r"\d+\.\d+(\.|$)", self.pairs_with_torch.replace("{minor}", "0")):
            raise ValueError('`pairs_with_torch` is two numbers, of which one may be {minor}, as in "1.{minor}"')
        for path, file in self.smoke.active_files.items():
            if not file.beside_settings and not any(f"{path}/".startswith(f"{shipped}/") for shipped in self.tests):
                raise ValueError(f"the test file {path} would not reach the runner: add its folder to `tests`")
        return self

    @property
    def origins(self) -> list[str]:
        return [url for key, url in self if key.endswith("origin") and url]

    def drops(self, package: str) -> bool:
        """Whether the wheel does without a package that the project requires. It never does without torch."""
        name = canonicalize_name(package)
        return name != "torch" and any(fnmatchcase(name, canonicalize_name(each)) for each in self.drop_requirements)

    def folder_in(self, tree: Path) -> Path:
        return tree / (self.subdirectory or "")

    def own_origin_for(self, toolchain: Toolchain) -> str | None:
        """The repository that has the project for this vendor, where `origin` does not."""
        return getattr(self, f"{toolchain.name}_origin", None)

    @property
    def has_checks(self) -> bool:
        """Whether a GPU could find its results wrong. A wheel that only loads has not been tested."""
        smoke = self.smoke
        return any([*smoke.checks.values(), *smoke.active_files, smoke.runs_built_in_checks])

    @property
    def required_gpu_code(self) -> tuple[str, ...]:
        """A recipe that declares nothing must still yield some GPU code."""
        if self.gpu_libraries is None:
            return () if self.ops else ("*",)
        return self.gpu_libraries


def build_order(names: Iterable[str], recipes: Mapping[str, Recipe]) -> tuple[str, ...]:
    """torch first, since the others are built against it. However the names were typed, the order is the same."""
    known = list(recipes)
    return tuple(sorted(set(names), key=lambda name: (not project_named(name).provides_torch, known.index(name))))
