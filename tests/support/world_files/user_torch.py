"""Stands in for torch on a user's machine. STUB_GPUS names its GPUs. As in torch, asking about one starts them."""

import os
from types import SimpleNamespace

from . import version

__version__ = version.__version__


class cuda:
    gpus = os.environ.get("STUB_GPUS", "").split()
    started_by = None

    @classmethod
    def init(cls):
        if cls.started_by not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        cls.started_by = os.getpid()

    @classmethod
    def is_initialized(cls):
        return cls.started_by == os.getpid()

    @classmethod
    def is_available(cls):
        return bool(cls.gpus)

    @classmethod
    def device_count(cls):
        return len(cls.gpus)

    @classmethod
    def get_device_properties(cls, index):
        cls.init()
        name = cls.gpus[index]
        if name.startswith("sm_"):
            return SimpleNamespace(gcnArchName="NVIDIA card", major=int(name[3:-1]), minor=int(name[-1]))
        return SimpleNamespace(gcnArchName=f"{name}:sramecc+:xnack-", major=9, minor=4)
