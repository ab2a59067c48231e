"""The JSON files through which this tool, the driver and the launcher talk.

The launcher starts once for each compiled file, so it imports this module only for type checking.
"""

from typing import Literal, TypedDict


class DriverRequest(TypedDict):
    """What the driver is asked to build."""

    backend: str
    backend_path: list[str]
    config_settings: dict[str, object]
    only_ask: bool  # for the backend's requirements, without building
    driven_by_cmake: bool
    hip: bool
    distribution: str
    needs_gpu_code: bool
    op_selector: str | None  # a script whose `select_ops` chooses the ops to prebuild
    ops: list[str]
    skip_ops: list[str]
    default_ops: list[str]
    optional_ops: list[str]
    jobs: int
    may_precompile: list[str]  # the roles whose files may get a precompiled header
    tree: str
    scratch: str


class BuildPlan(TypedDict, total=False):
    """What the driver has found out so far."""

    style: Literal["classic", "jit"]
    prebuilt: list[str]
    jit: list[str]
    incompatible: list[str]
    host_only: list[str]
    gpu_libraries: list[str]  # present once setuptools begins to compile
    files: int
    asks_for: list[str]  # the answer to `only_ask`
    # Each of these is a reason for which the driver stopped.
    refusal: str  # the user chose ops that the tree does not offer
    failure: str  # a chosen op cannot be built
    other_name: str
    no_gpu_source: bool


class CompilerPlan(TypedDict):
    """How the launcher runs one compiler."""

    program: str
    kind: str  # as ccache names compilers
    cache: list[str]  # the compiler cache's program, if there is one
    stand_in: str  # the script that the cache takes for the compiler
    identity: str  # changes whenever the compiler's output may
    flags: list[str]
    hidden_flags: list[str]  # added behind the cache, so the identity must cover them
    lists_headers: bool  # the cache takes a list of the headers, and need not preprocess


class LauncherPlan(TypedDict):
    """What the launcher needs in every build."""

    compilers: dict[str, CompilerPlan]  # by role: "host" and "device"
    scratch: str
    installed: list[str]  # the folders that hold what this tool installed
    own_code: str  # a digest of the launcher's code that shapes a cached object
    objcopy: str
    cpu_flags: list[str]  # patterns of the flags for newer CPUs that the project may use
    jobs: int
    slots: str  # the folder of the locks that limit this machine to `jobs` compilers
    turns: str  # the folder of the locks that keep two builds from compiling the same file at once


class ExtensionsPlan(LauncherPlan):
    """What the launcher needs in a build that setuptools drives."""

    tree: str
    places: list[tuple[str, str]]  # absolute folders, each with the relative path that replaces it in a command
    standard: int  # the oldest C++ standard that torch takes
    wavefront: list[str]  # the flags that replace a project's own wavefront size
    unique_id_flag: str
    link_flags: list[str]
    replicas: str  # the folder in which precompiled headers are made and kept
    links: list[str]  # the entries of the scratch folder that a replica needs too
    header_inputs: dict[str, str]  # by role, a digest of what a precompiled header depends on besides its flags


class CompiledFile(TypedDict):
    """One line of the journal."""

    source: str
    role: str
    outcome: Literal["hit", "miss", "uncached"]
    code: int
    peak_kib: int
    seconds: float  # without any wait
    precompiled: bool
    passes: list[str]  # those that the cache did not have
    whole: list[str]  # why a HIP file was not split into passes
    directory: str
    command: list[str]
