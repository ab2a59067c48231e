"""Where a cell's torch comes from: an index, this machine, or our own build."""

from pkgutil import resolve_name

from apex_wheels.plan.config import Config
from apex_wheels.plan.torch_sources.base import (
    BeingPublished,
    BuiltTorch,
    Contents,
    LockRequest,
    ReadyMade,
    TorchSource,
)
from apex_wheels.plan.torch_sources.own_build import OwnBuild
from apex_wheels.records.lock import Packages

__all__ = [
    "BeingPublished",
    "BuiltTorch",
    "Contents",
    "LockRequest",
    "TorchSource",
    "configured_source",
    "lock_packages",
    "locked_source",
]

_SOURCES = ("machine:FromMachine", "index:FromIndex")  # each is a module and its class; the first that applies is used
READY_MADE: tuple[type[ReadyMade], ...] = tuple(resolve_name(f"{__name__}.{source}") for source in _SOURCES)


def configured_source(config: Config) -> type[ReadyMade]:
    """The source that the settings choose. Where we build torch, it supplies everything else."""
    return next(source for source in READY_MADE if source.is_chosen_by(config))


def lock_packages(request: LockRequest) -> Packages:
    source = configured_source(request.config)
    return source.lock_without_torch(request) if request.builds_torch else source.lock(request)


def locked_source(packages: Packages, built: BuiltTorch | None = None) -> TorchSource:
    source = next(source for source in READY_MADE if source.is_locked_in(packages))(packages)
    return OwnBuild(source, built) if packages.from_source else source
