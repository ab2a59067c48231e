"""In place of apex's checks, which need a real torch: one use of everything that the probe offers a project."""

import importlib

import torch

OP = "fused_layer_norm_cuda"


def work():
    return importlib.import_module("apex").weight_gradient(torch.arange(5))


def plain_work():
    torch.clock += 1


def refuses(session):
    try:
        importlib.import_module("apex").weight_gradient(torch.arange(0))
    except Exception as error:
        raise session.Refused(str(error)) from None
    return "right"


def compare():
    assert work() == 10, f"the weight gradient is {work()}"
    return "right"


def run(session):
    if session.spec["norm_dtypes"] and session.check("setup", "apex imports", lambda: __import__("apex").__name__):
        session.check("layer_norm", "float32, five rows", compare, op=OP)
        session.check("layer_norm", "float32, no rows", lambda: refuses(session), op=OP)
        session.check("adam", "float32, a huge tensor", compare, op="amp_C", gibibytes=50)
        session.launches("forward", lambda: work, OP, ["cuApplyLayerNorm"])
        session.launches("both passes", lambda: work, OP, ["cuApplyLayerNorm", "cuComputeGradInput"])
        session.keeps_pace("five rows", lambda: work, lambda: plain_work)
