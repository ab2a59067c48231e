"""The audit stage: the wheel is judged against what its cell declared."""

import re

from apex_wheels.audit import AUDIT_NAME, Expectation, audit_wheel
from apex_wheels.compile.explain import way_around
from apex_wheels.compile.first_use import compile_one_jit_op
from apex_wheels.pipeline.import_trial import with_import_trial
from apex_wheels.pipeline.journal import Journal
from apex_wheels.plan.tools import Tools
from apex_wheels.system.errors import StageFailed


def audit(journal: Journal, tools: Tools) -> None:
    job, manifest = journal.job, journal.manifest
    assert manifest.wheel is not None and manifest.ops is not None
    wheel = journal.folder / manifest.wheel.name
    is_pure = wheel.name.endswith("-any.whl")
    required_gpu_code = (job.recipe.gpu_libraries or ()) if is_pure else job.recipe.required_gpu_code
    with journal.stage("audit") as step:
        expectation = Expectation(
            targets=job.family.targets,
            toolchain=job.toolchain.name,
            ops=manifest.ops,
            requires_torch=None if is_pure else job.torch.version,
            library_dirs=tools.library_dirs,
            max_glibc=job.lock.build.max_glibc,
            max_glibcxx=job.lock.build.max_glibcxx,
            contents=job.recipe.contents,
            gpu_libraries=manifest.ops.gpu_libraries or required_gpu_code,
            host_libraries=job.recipe.host_libraries,
            required_libraries=job.recipe.required_libraries,
            partial_targets=job.recipe.partial_targets,
            cpu_flags=job.recipe.cpu_flags,
            empty_kernels=job.recipe.empty_kernels,
        )
        report = audit_wheel(wheel, expectation)
        if report.ok:
            step.progress = lambda: "importing the installed wheel"
            report = with_import_trial(job, tools, wheel, report, step.log)
        report.write(journal.folder / AUDIT_NAME)
        if not report.ok:
            problems = "".join(f"\n  {problem}" for problem in report.problems)
            raise StageFailed(f"The wheel failed its audit:{problems}", way_around(job, re.findall(r"\w+", problems)))
        compiled = manifest.ops.prebuilt or [library.path for library in report.libraries if library.targets]
        if compiled:
            step.detail = f"{', '.join(compiled)} for {', '.join(job.family.targets)}"
        else:
            step.detail = "JIT-only: no prebuilt op" if manifest.jit_only else "no GPU code"
        lines = [step.detail, *(f"Not checked: {what}" for what in report.not_checked), f"See {AUDIT_NAME}.\n"]
        with step.log.open("a", encoding="utf-8") as stream:
            stream.write("\n".join(lines))
        if manifest.ops.jit:
            step.progress = lambda: "compiling one JIT op from the installed wheel"
            step.detail += f"; {compile_one_jit_op(job, tools, manifest, step.log)}"
