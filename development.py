"""The Nox sessions for working on apex-wheels itself. They run in the environment that `./dev` sets up."""

import nox

BENCHMARKS = ("matrix", "audit", "publish", "plan", "lock")
SIDE_BY_SIDE = ("-q", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")
# A file's tests share a server or a cluster, so they stay on one worker.
INTEGRATION = ("tests/integration", "--numprocesses=2", "--dist=loadfile")


def run(session: nox.Session, *command: str) -> None:
    session.run("./dev", *command, external=True)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The quick tests: no GPU, no torch, no root"""
    run(session, "pytest", *SIDE_BY_SIDE, *(session.posargs or ("-m", "not slow")))


@nox.session(python=False, default=False)
def slow_tests(session: nox.Session) -> None:
    """The other tests that need no GPU, torch or root. Most build a wheel"""
    run(session, "pytest", *SIDE_BY_SIDE, "-m", "slow", *session.posargs)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on the source, and the direction of imports"""
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "mypy")
    run(session, "lint-imports")


@nox.session(python=False, default=False)
def integration(session: nox.Session) -> None:
    """The tests with the real hipcc, an S3 server and Slurm"""
    run(session, "pytest", "-q", "--durations=10", "-rfEs", "--no-fold-skipped", *(session.posargs or INTEGRATION))


@nox.session(python=False, default=False)
def mirror(session: nox.Session) -> None:
    """Build local stand-ins for GitHub and AMD's indexes under .mirror/"""
    run(session, "python", "-m", "tools.mirror", *session.posargs)


@nox.session(python=False, default=False)
def rehearse(session: nox.Session) -> None:
    """Build one real cell from the mirror, stage it, and have pip download it"""
    run(session, "python", "-m", "tools.mirror.rehearse")


@nox.session(python=False, default=False)
def benchmark(session: nox.Session) -> None:
    """Measure speed as ratios. After `--`, name some of: matrix audit publish plan lock"""
    if unknown := set(session.posargs) - set(BENCHMARKS):
        session.error(f"No benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    for name in session.posargs or BENCHMARKS:
        run(session, "python", "-m", f"tools.benchmarks.{name}")
