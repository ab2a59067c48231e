"""Runs apex's checks on the CPU: CHECKS_FOLDER APEX_2021_FOLDER REQUEST_JSON. Prints the outcome of each case.

The request maps a fault to a regular expression for the cases to run with it. SGD, LAMB, Adagrad and NovoGrad are the
2021 source's classes. Nothing here has streams, so the cases about them hold only their arithmetic.
"""

import importlib
import importlib.machinery
import json
import re
import sys
import types
from pathlib import Path
from unittest import SkipTest

import torch

checks, source, request = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
sys.path[:0] = [str(checks.parent), str(Path(__file__).with_name("cpu_kernels"))]
amp_C, newer_apex, megatron_ops = map(importlib.import_module, ("amp_C", "newer_apex", "megatron_ops"))
suite, bench = (importlib.import_module(f"checks.{name}") for name in ("suite", "bench"))

torch.set_num_threads(1)
torch.cuda.IntTensor = torch.IntTensor
torch.cuda.FloatTensor = lambda content, device: torch.FloatTensor(content)
torch.cuda.current_device = torch.cuda.device_count = int
bench.on_side_stream = bench.in_graph = lambda work, _: work()
sys.modules["apex"] = apex = types.ModuleType("apex")
apex.__path__, apex.__spec__ = [str(source / "apex")], importlib.machinery.ModuleSpec("apex", None)
importlib.import_module("apex.optimizers").FusedAdam = newer_apex.FusedAdam
packages = ["normalization", "normalization.fused_layer_norm", "fused_dense", "mlp", "contrib", "contrib.xentropy"]
packages += ["parallel", "parallel.optimized_sync_batchnorm"]
sys.modules |= dict.fromkeys(["syncbn", "apex_C", *(f"apex.{name}" for name in packages)], newer_apex)
sys.modules |= megatron_ops.LIBRARIES


class Session:
    device, under_launcher, seed = "cpu", False, "a wheel's digest"
    prebuilt = ("fused_dense_cuda", "mlp_cuda", "xentropy_cuda", "syncbn", "apex_C", *megatron_ops.LIBRARIES)

    class Refused(Exception):
        pass

    def __init__(self, pattern):
        types = ["float32", "float16", "bfloat16"]
        self.spec = {"adam_dtypes": types, "norm_dtypes": types, "rms_norm": True}
        self.pattern, self.outcomes = pattern, {}

    def check(self, group, name, test, op="", gibibytes=0):
        title = f"{group}: {name}"
        if re.fullmatch(self.pattern, title):
            self.outcomes[title] = ["skipped", "too large for a CPU"] if gibibytes else self.outcome_of(test)
        return True

    def outcome_of(self, test):
        try:
            return ["passed", test()]
        except SkipTest as reason:
            return ["skipped", str(reason)]
        except self.Refused as error:
            return ["refused", str(error)]
        except Exception as error:
            return ["failed", f"{type(error).__name__}: {error}"]

    def launches(self, name, prepare, *_):
        """The runner's own tests hold the tracing and the timing. Here the work only has to run."""
        self.check("kernels", name, lambda: str(type(prepare()())))

    def keeps_pace(self, name, *prepares):
        self.check("speed", name, lambda: str([type(prepare()()) for prepare in prepares]))


outcomes = {}
for amp_C.FAULT, pattern in request.items():
    suite.run(session := Session(pattern))
    outcomes[amp_C.FAULT] = session.outcomes
print(json.dumps(outcomes))
