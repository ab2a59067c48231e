"""A project's own tests and a team's: pytest runs each file in a process of its own, and each file is one check."""

import base64
import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from junitparser import JUnitXml, JUnitXmlError

from apex_wheels.records.manifest import TESTS_ARCHIVE, Manifest
from apex_wheels.records.smoke import Check, CheckOutcome, Level
from apex_wheels.records.smoke_spec import EVERY_TEST, OwnTestFile
from apex_wheels.smoke.environment import only_gpu, with_compilers
from apex_wheels.smoke.junit import error_xml, unpassed_tests
from apex_wheels.smoke.probe import Probe
from apex_wheels.smoke.standalone.own_tests import NO_PYTEST_EXIT_CODE
from apex_wheels.system import archives, process
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import write_atomic

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2**30
MAX_ENTRIES = 100_000
_FAILURES_NAMED = 5
_NO_PYTEST = "Test files need pytest. Add it to `smoke.test_requires`, or with --installed, install it."
_NOTHING_COLLECTED = 5  # pytest's exit code


@dataclass(frozen=True)
class _TestFile:
    tree: Path
    name: str
    options: OwnTestFile
    env: Mapping[str, str]
    skips: Mapping[str, str] = field(default_factory=dict)  # pattern -> reason
    listed: bool = True  # in the recipe, so it must run a test. The deep level finds files by itself


def forget_results(folder: Path) -> None:
    for pattern in ("junit-*.xml", "logs/test-*.log"):
        for path in folder.glob(pattern):
            path.unlink()


def run_own_tests(manifest: Manifest, folder: Path, probe: Probe, level: Level) -> None:
    """A failure stops no other file. Every single test is in its file's JUnit report."""
    spec, found = manifest.recipe.smoke, probe.findings
    source_tree = probe.scratch / "tree"
    if not spec.active_files and level != "deep":
        return
    lists_files_of_source = any(not file.beside_settings for file in spec.active_files.values())
    if lists_files_of_source or level == "deep":
        try:
            archives.unpack(folder / TESTS_ARCHIVE, source_tree, MAX_UNPACKED_BYTES, MAX_ENTRIES)
        except (OSError, archives.BadArchive) as error:
            if lists_files_of_source or manifest.recipe.tests or not spec.active_files:
                found.fail("no checks", f"The test cannot unpack {TESTS_ARCHIVE}, which the build writes: {error}")
                return
    env = {**probe.env, **only_gpu(probe.env, found.device)}
    compiling_env = env if manifest.jit_only else with_compilers(env, probe.python)
    listed_env = {**compiling_env, **spec.test_env}
    for name, options in spec.active_files.items():
        tree = _write_out(options.contents, probe.scratch / "team") if options.beside_settings else source_tree
        found.checks.append(_check_file(_TestFile(tree, name, options, listed_env), folder, probe))
    # Where the recipe lists files, the list is all that runs: PyTorch's whole suite takes days.
    if level == "deep" and not lists_files_of_source and (folder / TESTS_ARCHIVE).exists():
        _run_every_file(manifest, source_tree, {**env, **spec.deep_env}, folder, probe)


def _run_every_file(manifest: Manifest, tree: Path, env: Mapping[str, str], folder: Path, probe: Probe) -> None:
    skips, checks = _deep_skips(manifest), []
    for path in sorted(tree.rglob("test_*.py")):
        name = path.relative_to(tree).as_posix()
        reasons = [reason for pattern, reason in skips.items() if fnmatchcase(name, pattern)]
        if reasons:
            checks.append(Check(group=name, name=EVERY_TEST, outcome="skipped", detail=reasons[0]))
        else:
            options = OwnTestFile(timeout_seconds=max(round(probe.seconds_left), 1))
            checks.append(_check_file(_TestFile(tree, name, options, env, skips, listed=False), folder, probe))
    probe.findings.checks += checks
    if all(check.outcome == "skipped" for check in checks) and not probe.findings.not_tested:
        reason = f"The deep level ran no test: {TESTS_ARCHIVE} holds none, or all were skipped."
        probe.findings.fail("no checks", reason)


def _deep_skips(manifest: Manifest) -> dict[str, str]:
    """The declared skips, and the tests of ops that cannot be loaded here."""
    spec, ops = manifest.recipe.smoke, manifest.ops
    assert ops  # only an audited wheel is tested
    usable = ops.jit if manifest.jit_only else ops.prebuilt
    skips = {pattern: reason for pattern, reason in spec.deep_skips.items() if reason}
    for pattern, needed in spec.deep_needs.items():
        missing = [op for op in needed if op not in usable]
        if missing:
            skips.setdefault(pattern, f"needs {', '.join(missing)}, which this wheel does not hold compiled")
    return skips


def _check_file(file: _TestFile, folder: Path, probe: Probe) -> Check:
    logger.info("Running %s, for up to %d s", file.name, file.options.timeout_seconds)
    slug = re.sub(r"[^\w.-]", "-", file.name.removesuffix(".py"))
    report = folder / f"junit-{slug}.xml"
    log = folder / "logs" / f"test-{slug}.log"
    started = time.monotonic()
    outcome, detail = _run_file(file, probe, report, log)
    unpassed = unpassed_tests(report, file.name, outcome) if report.exists() else ()
    if not report.exists():  # or CI would show nothing for this file
        write_atomic(report, error_xml(file.name, EVERY_TEST, detail))
    seconds = round(time.monotonic() - started, 1)
    blocking = file.options.blocking
    if outcome == "failed" and not blocking:
        logger.warning("%s failed, which does not block publishing: %s", file.name, detail)
    return Check(
        group=file.name,
        name=EVERY_TEST,
        outcome=outcome,
        detail=detail,
        seconds=seconds,
        blocking=blocking,
        unpassed=unpassed,
    )


def _run_file(file: _TestFile, probe: Probe, report: Path, log: Path) -> tuple[CheckOutcome, str]:
    if not (file.tree / file.name).exists():
        return "failed", "this source tree has no such file"
    raw = probe.scratch / "junit.xml"
    raw.unlink(missing_ok=True)
    result = _start_pytest(file, probe, raw, log)
    complaint = probe.launcher_complaint(result, finished=False)
    if complaint:
        probe.findings.fail("launcher failed", f"{complaint}, in {file.name}.")
    if result.returncode == NO_PYTEST_EXIT_CODE:
        probe.findings.not_tested = _NO_PYTEST
        return "skipped", _NO_PYTEST
    if result.timed_out:
        return "failed", f"timed out after {file.options.timeout_seconds} s; see logs/{log.name}"
    try:
        cases = [case for suite in JUnitXml.fromfile(str(raw)) for case in suite]
    except (OSError, SyntaxError, JUnitXmlError):
        return "failed", f"pytest ended with {result.returncode} and no report:\n{result.tail(5)}"
    write_atomic(report, redact(raw.read_text(encoding="utf-8")).encode())
    failed = [case for case in cases if case.is_failure or case.is_error]
    passed = sum(case.is_passed for case in cases)
    skipped = sum(case.is_skipped for case in cases)
    detail = f"{passed} passed, {len(cases) - passed - skipped} failed, {skipped} skipped"
    if failed:
        names = ", ".join(str(case.name) for case in failed[:_FAILURES_NAMED])
        return "failed", f"{detail}: {names[:500]}; see logs/{log.name}"
    if result.returncode not in (0, _NOTHING_COLLECTED):
        return "failed", f"{detail}, but the run ended with exit code {result.returncode}:\n{result.tail(2)}"
    if not passed:
        return "failed" if file.listed else "skipped", f"no test ran ({detail})"
    return "passed", detail


def _start_pytest(file: _TestFile, probe: Probe, report: Path, log: Path) -> process.Finished:
    options = ["-v", f"--junitxml={report}"]
    if file.options.skip:
        options += ["-k", " and ".join(f"not {word}" for word in file.options.skip)]
    request = {"tree": str(file.tree), "path": file.name, "skips": file.skips, "options": options}
    return probe.start("own_tests", request, file.env, log, file.options.timeout_seconds)


def _write_out(contents: Mapping[str, str], tree: Path) -> Path:
    for name, encoded in contents.items():
        write_atomic(tree / name, base64.b64decode(encoded))
    return tree
