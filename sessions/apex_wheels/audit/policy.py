"""What a wheel may leave to the user's machine. The manylinux part is auditwheel's own data."""

import functools
import json
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any

from apex_wheels.binary.gpu_code import Provider
from apex_wheels.toolchains import TOOLCHAINS, Toolchain

# The headers of torch, Python and the compiler. Each vendor's are in its `GpuCode`.
_HEADERS = (
    r"(ATen|c10|caffe2|torch|pybind11|TH|THC|THH|THCUNN|sys|bits|linux)/.*",
    r"(Python|assert|ctype|dlfcn|errno|fcntl|float|inttypes|limits|math|omp|pthread|std\w+|string|time|unistd)\.h",
    r"\w+intrin\.h|[a-z_]+",
)
_LOADER = Provider("system", (r"ld-linux[\w-]*\.so\.\d", r"ld64\.so\.\d"))
_TORCH = (
    Provider("torch", (r"lib(c10|shm|torch|torch_cpu|torch_global_deps|torch_python)\.so",)),
    # The OpenMP runtime that torch brings.
    Provider("torch", (r"libgomp(-\w+)?\.so(\.1)?", r"libomp\.so"), r"(GOMP|omp|__kmpc)_.*"),
)


@dataclass(frozen=True)
class Manylinux:
    """What every distribution with this glibc has (PEP 600)."""

    glibc: str
    aliases: tuple[str, ...]
    libraries: frozenset[str]
    versions: dict[str, frozenset[str]]  # for each machine, symbol versions such as GLIBCXX_3.4.24


@functools.cache
def manylinux_policies() -> tuple[Manylinux, ...]:
    """The policies of auditwheel, oldest first."""
    rows = json.loads(resources.files("auditwheel").joinpath("policy/manylinux-policy.json").read_bytes())
    rows.sort(key=lambda row: -row["priority"])
    return tuple(_policy(row) for row in rows if row["name"].startswith("manylinux_"))


def _policy(row: dict[str, Any]) -> Manylinux:
    versions = {}
    for machine, families in row["symbol_versions"].items():
        versions[machine] = frozenset(f"{family}_{version}" for family in families for version in families[family])
    glibc = row["name"].removeprefix("manylinux_").replace("_", ".")
    return Manylinux(glibc, tuple(row["aliases"]), frozenset(row["lib_whitelist"]), versions)


@functools.lru_cache(maxsize=1024)
def provider_of(soname: str) -> Provider | None:
    system = Provider("system", tuple(map(re.escape, manylinux_policies()[-1].libraries)))
    vendors = (provider for toolchain in TOOLCHAINS for provider in toolchain.code.providers)
    return next((provider for provider in (_LOADER, system, *_TORCH, *vendors) if provider.supplies(soname)), None)


def vendor_of(soname: str) -> Toolchain | None:
    """The toolchain whose GPUs the library serves."""
    return next((toolchain for toolchain in TOOLCHAINS if provider_of(soname) in toolchain.code.providers), None)


def is_system(soname: str) -> bool:
    provider = provider_of(soname)
    return provider is not None and provider.kind == "system"


def is_external_header(name: str) -> bool:
    vendors = (pattern for toolchain in TOOLCHAINS for pattern in toolchain.code.headers)
    return any(re.fullmatch(pattern, name) for pattern in (*_HEADERS, *vendors))
