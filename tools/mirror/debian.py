"""Debian packages, fetched and unpacked without root and without touching apt's own state."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tools.mirror.cache import MirrorError, cache_dir, once, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")


@dataclass(frozen=True)
class Packages:
    """Packages to take from the first of `suites` that has them. Each of `names` may be `name=version`."""

    names: str
    suites: tuple[str, ...]


def archives(index_targets: str) -> tuple[str, str]:
    """The main and the security archive, from lines of "address suite component"."""
    rows = [line.split() for line in index_targets.splitlines()]

    def find(suffix: str) -> str | None:
        suites = {name + suffix for name in ("bookworm", "oldstable", "oldoldstable")}
        found = [row[0].rstrip("/") for row in rows if row[2:] == ["main"] and row[1] in suites]
        # Other vendors' repositories may call their suite bookworm too.
        return max(found, key=lambda address: address.endswith(f"/debian{suffix}"), default=None)

    main = find("")
    if main is None:
        raise MirrorError(
            "apt's sources name no Debian 12 (bookworm) archive. The mirror's compiler is "
            "Debian 12's: run this on that system, or in a debian:12 container."
        )
    return main, find("-security") or f"{main}-security"


def choose(madison: str, wanted: Packages) -> list[str]:
    """`name=version` for each package, from the output of `apt-cache madison`."""
    rows = [[cell.strip() for cell in line.split("|")] for line in madison.splitlines()]

    def pick(word: str) -> str:
        name, _, exact = word.partition("=")
        for suite in wanted.suites:
            for package, version, source in rows:
                if package == name and f" {suite}/" in source and exact in ("", version):
                    return f"{name}={version}"
        offered = ", ".join(sorted({version for package, version, _ in rows if package == name})) or "none"
        raise MirrorError(
            f"Debian no longer has {word} in {' or '.join(wanted.suites)}. Its versions are: {offered}. "
            "Update the list in tools/mirror/toolchain.py."
        )

    return [pick(name) for name in wanted.names.split()]


def unpack(groups: Mapping[str, Sequence[Packages]], scratch: Path) -> list[str]:
    """Unpack each group into scratch/<group>; return the versions. apt checks every hash."""
    options = _private_apt(scratch / "apt")
    run("apt-get", *options, "--error-on=any", "update")
    names = {word.partition("=")[0] for group in groups.values() for each in group for word in each.names.split()}
    madison = run("apt-cache", *options, "madison", *sorted(names))
    versions: list[str] = []
    jobs = []
    with ThreadPoolExecutor(4) as pool:
        for folder, group in groups.items():
            pins = [pin for each in group for pin in choose(madison, each)]
            versions += pins
            debs = scratch / f"{folder}-debs"
            debs.mkdir()
            (scratch / folder).mkdir()
            run("apt-get", *options, "download", *pins, cwd=debs)
            largest_first = sorted(debs.glob("*.deb"), key=lambda deb: -deb.stat().st_size)
            jobs += [pool.submit(run, "dpkg-deb", "-x", deb, scratch / folder) for deb in largest_first]
    for job in jobs:
        job.result()
    return versions


def source_archive(package: str, suite: str, sha256: str) -> Path:
    """The cached upstream archive of a source package."""

    def fetch(folder: Path) -> None:
        options = _private_apt(folder / "apt", sources_of=suite)
        run("apt-get", *options, "--error-on=any", "update")
        run("apt-get", *options, "source", "--tar-only", "--download-only", package, cwd=folder / "apt")
        for archive in (folder / "apt").glob("*.orig.tar.*"):
            if hashlib.sha256(archive.read_bytes()).hexdigest() == sha256:
                archive.rename(folder / "source.tar")
                return shutil.rmtree(folder / "apt")
        raise MirrorError(f"The source of {package} in Debian's {suite} is not the expected file.")

    return once(cache_dir() / "downloads" / sha256, fetch) / "source.tar"


def _dates_of(suite: str) -> str:
    """A snapshot's lists of these expire in a week. That is no risk, since we name the versions that we take."""
    return " check-valid-until=no" if suite in ("sid", "experimental") else ""


def _private_apt(state: Path, sources_of: str | None = None) -> list[str]:
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    no_cache = ("-o", "Dir::Cache::pkgcache=", "-o", "Dir::Cache::srcpkgcache=")
    main, security = archives(run("apt-get", *no_cache, "indextargets", "--no-release-info", "--format", fields))
    suites = {"bookworm": main, "bookworm-security": security, "trixie": main, "sid": main, "experimental": main}
    for folder in ("lists/partial", "cache", "empty"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(
        "".join(
            f"deb [arch=amd64 target=Packages signed-by={KEYRING}{_dates_of(suite)}] {address} {suite} main\n"
            for suite, address in suites.items()
        )
        if sources_of is None
        else f"deb-src [signed-by={KEYRING}] {main} {sources_of} main\n"
    )
    # The machine's hooks act on the machine's own apt folders.
    (state / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in HOOKS))
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state / "cache",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "APT::Default-Release": "",
        "Acquire::http::Timeout": 20,
    }
    return [f"-c={state / 'apt.conf'}", *(f"-o={key}={value}" for key, value in settings.items())]
