"""What `python -m tools.gpu` shows. Each step returns what it saw, or raises Unproven."""

import collections
import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tools.gpu.bench import (
    PORTED_2021,
    SOME_CHECKS_PASSED,
    TODAY,
    checks_of,
    most_of_the_memory,
    require,
)
from tools.gpu.schedule import Step
from tools.gpu.variants import OVERRUN, VARIANTS
from tools.mirror.downloads import download

MEGATRON = (
    "megatron-core",
    "megatron_core-0.16.1-cp312-cp312-manylinux_2_24_x86_64.manylinux_2_28_x86_64.whl",
    "3fb26cb407aa3c4b609c08664022c08146f1648b3d6f2ef2bbe9d3b1294ace61",
)
LOSS_TOLERANCE = 0.05  # of a loss that falls from 5.6; the two runs round to bfloat16 in different places
DEFAULT_OPS = {TODAY: 7, PORTED_2021: 2}
TWO_OPS = "amp_C,fused_layer_norm_cuda"
SANITIZER = "compute-sanitizer --tool memcheck"
# It slows the checks more than tenfold. So it gets those about sizes and addresses, in shares that run side by side.
SANITIZED = (
    ("adam", "sgd", "master_sgd", "adagrad"),
    ("lamb", "lamb_stages", "novograd", "scale", "axpby", "l2norm"),
    ("layer_norm", "rms_norm"),
    ("softmax", "masked_softmax", "causal_softmax", "weight_gradient", "rotary"),
)
SANITIZED_CHECKS = (
    "*, sizes around *",
    "*, more tensors than *",
    "*, saved and resumed",
    "*16, *widths from *",
    "*, memory_efficient",
    "*, 20 to 516 keys",
    "*, odd *",
    "*, packed sequences",
    "*empty*",
    "*, misaligned tensors",
)
OTHER_GROUPS = ("contrib_adam", "dense", "mlp", "xentropy", "syncbn", "flatten")
ANY_OUTCOME = range(5)  # the record is read instead


def build(bench, source):
    bench.configure(source, source)
    bench.invoke(source, "build", "--no-smoke")
    manifest = bench.manifest(source)
    require(manifest.audited and len(manifest.ops.prebuilt) == DEFAULT_OPS[source], f"it holds {manifest.ops}")
    shutil.copytree(bench.result(source), bench.root / "untested" / source)
    return f"{manifest.wheel.name}, compiled in {manifest.stages['compile'].seconds:.0f} s"


def summary(record):
    counts = collections.Counter(check.outcome for check in record.checks)
    return f"{', '.join(f'{count} {outcome}' for outcome, count in counts.items())} in {record.seconds:.0f} s"


def failures(record):
    failed = [
        f"{check.group}: {check.name}: {check.detail:.200}" for check in record.checks if check.outcome == "failed"
    ]
    return "\n".join(failed[:3]) or record.reason


def gate(bench, source):
    """Other steps keep the GPU busy meanwhile, which must not fail a sound wheel."""
    with most_of_the_memory:
        bench.invoke(source, "build")
    record = bench.record(source)
    require(record.outcome == "passed", record.reason)
    require(set(record.ops.values()) == {"checked"}, f"some ops did not run: {record.ops}")
    huge = {check.outcome for check in record.checks if "2^31" in check.name}
    require(huge and "skipped" not in huge, "the checks past 2^31 elements did not all run")
    slowest = max(record.timings, key=lambda timing: timing.fused_ms / timing.torch_ms)
    speed = f"slowest beside torch: {slowest.name}, {slowest.fused_ms} against {slowest.torch_ms} ms"
    return f"{summary(record)}; {record.gpu.name}, driver {record.gpu.driver}\n{speed}"


def release(bench, source):
    return bench.release_and_install(source)


def awkward_inputs(bench, source):
    with most_of_the_memory:
        return bench.use(source, "tools/gpu/awkward_inputs.py")


def megatron(bench):
    with zipfile.ZipFile(download(*MEGATRON)) as wheel:
        wheel.extractall(bench.packages(TODAY))
    # Some of Megatron's own layers call torch.compile, which needs a compiler.
    variables = {"TORCHDYNAMO_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(partial(bench.use, TODAY, "tools/gpu/train_gpt.py", **variables), ("fused", "unfused")))
    fused, unfused = (json.loads(text.splitlines()[-1]) for text in printed)
    gaps = [abs(one - other) for one, other in zip(fused, unfused, strict=True)]
    seen = (
        f"loss {fused[0]:.3f} -> {fused[-1]:.3f} in {len(fused)} steps, at most {max(gaps):.4f} from the unfused run's"
    )
    require(fused[-1] < 0.75 * fused[0] and all(gap < LOSS_TOLERANCE for gap in gaps), seen)
    return seen


def cost_of_mends(bench):
    return bench.use(TODAY, "tools/benchmarks/mends.py")


def passes_in_part(bench, job, *flags):
    """Not every check runs, so the gate must stay shut."""
    bench.invoke(job, "smoke", *flags, exit_codes=ANY_OUTCOME)
    record = bench.record(job)
    require(record.reason.startswith(SOME_CHECKS_PASSED), f"{summary(record)}\n{failures(record)}")
    require(any(check.outcome == "passed" and check.group != "setup" for check in record.checks), "no check ran")
    bench.invoke(job, "publish", "--dev", exit_codes=[3])
    return summary(record)


def other_ops(bench):
    bench.configure("other-ops", TODAY, checks_of(OTHER_GROUPS))
    bench.invoke("other-ops", "build", "--ops", "all", "--no-smoke")
    return passes_in_part(bench, "other-ops")


def deep(bench):
    """apex's own tests. The gate runs our checks."""
    bench.configure("deep", PORTED_2021, checks_of(["training"]))
    bench.receive("deep", bench.root / "untested" / PORTED_2021)
    seen = passes_in_part(bench, "deep", "--deep")
    passed = [check.group for check in bench.record("deep").checks if check.outcome == "passed"]
    require(any(group.endswith(".py") for group in passed), "none of apex's own tests ran")
    return seen


def sanitized(bench, groups):
    job = f"sanitizer-{groups[0]}"
    bench.configure(job, TODAY, checks_of(groups, SANITIZED_CHECKS))
    bench.receive(job, bench.root / "untested" / TODAY)
    seen = passes_in_part(bench, job, "--under", SANITIZER)
    require(bench.record(job).under == SANITIZER, "the record names no launcher")
    return seen


def is_refused(bench, job, *flags):
    bench.invoke(job, "smoke", *flags, exit_codes=[1])
    answer = json.loads(bench.invoke(job, "publish", "--dev", "--json", exit_codes=[3]))
    require(answer["refused"] and not answer["published"], f"publish answered {answer}")
    return bench.record(job)


def unmended(bench, source):
    job = f"{source}-unmended"
    bench.configure(job, source, checks_of(["adam", "sgd"], ["float32, *"]), "mends = false")
    bench.invoke(job, "build", "--no-smoke", "--ops", TWO_OPS)
    record = is_refused(bench, job)
    return f"{summary(record)}\n{failures(record)}"


def build_variant(bench, variant):
    bench.configure(variant.name, TODAY, checks_of([variant.group], [f"*{variant.dtype}, *"]))
    ops = f"{TWO_OPS},{variant.other_op}".rstrip(",")
    bench.invoke(variant.name, "build", "--no-smoke", "--ops", ops, "--repo-hashtag", variant.name)


def broken(bench, variant):
    build_variant(bench, variant)
    record = is_refused(bench, variant.name)
    require(any(check.outcome == "failed" and check.group == variant.group for check in record.checks), record.reason)
    return f"{summary(record)}\n{failures(record)}"


def only_a_sanitizer_sees(bench):
    build_variant(bench, OVERRUN)
    reason = is_refused(bench, OVERRUN.name, "--under", SANITIZER).reason
    require("compute-sanitizer" in reason, reason)
    return reason.partition("\n")[0]


def from_elsewhere(bench, result):
    bench.configure("elsewhere", TODAY)
    bench.receive("elsewhere", result)
    with most_of_the_memory:
        bench.invoke("elsewhere", "smoke")
    return f"{summary(bench.record('elsewhere'))}; copy {bench.result('elsewhere')}/smoke.json back to publish it"


def _from_source_to_pip(source):
    steps, last = [], ""
    for name, work in (("build", build), ("gate", gate), ("release", release), ("awkward-inputs", awkward_inputs)):
        steps.append(Step(f"{source}/{name}", partial(work, source=source), last))
        last = steps[-1].name
    return [*steps, Step(f"{source}/unmended", partial(unmended, source=source), f"{source}/build")]


_BUILT = f"{TODAY}/build"  # it fills the compiler cache
STEPS = (
    *_from_source_to_pip(TODAY),
    *_from_source_to_pip(PORTED_2021),
    Step(f"{TODAY}/megatron", megatron, f"{TODAY}/release"),
    Step(f"{PORTED_2021}/deep", deep, f"{PORTED_2021}/build"),
    Step(f"{TODAY}/other-ops", other_ops, _BUILT),
    *(Step(f"sanitizer/{groups[0]}", partial(sanitized, groups=groups), _BUILT) for groups in SANITIZED),
    Step(f"sanitizer/{OVERRUN.name}", only_a_sanitizer_sees, _BUILT),
    *(Step(f"broken/{variant.name}", partial(broken, variant=variant), _BUILT) for variant in VARIANTS),
    Step(f"{TODAY}/cost-of-mends", cost_of_mends, f"{TODAY}/release", alone=True),
)
