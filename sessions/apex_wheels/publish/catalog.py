"""`_catalog.json`: one index's files, and the verdict on each. Every page is rendered from it."""

import email.parser
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version
from pydantic import AwareDatetime, Field

from apex_wheels.projects import project_named
from apex_wheels.publish import first_format
from apex_wheels.publish.file_names import identify, parse_version, platform_and_torch
from apex_wheels.publish.required_torch import PinnedFile, RequiredTorch
from apex_wheels.publish.store import digest_of
from apex_wheels.records import needs
from apex_wheels.records.facts import Fact, Kind, Removal, Verdict, judge
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke import SmokeRecord
from apex_wheels.system.archives import DAMAGE, metadata_of_wheel
from apex_wheels.system.errors import Refused
from apex_wheels.system.model import Model, Name, Stored, Url

CATALOG_NAME = "_catalog.json"
RECORDS = "_records/"  # no project's name starts with an underscore
RECORD_KINDS = ("manifest", "smoke", "smoke-not-tested")
ATTESTATION = "sigstore"  # one more kind of record, which a wheel may lack

SmokeKind = Literal["smoke", "smoke-not-tested"]


class IndexCell(NamedTuple):
    """The wheels of one cell compete for the same users."""

    project: str
    branch: str
    python: str


class Origin(Model):
    """What only a wheel that we published has."""

    python: str
    branch: str
    torch: RequiredTorch
    locked: AwareDatetime | None = None  # when its inputs were chosen, which tells a replay from a new run
    jit_only: bool = False
    jit_needs: str | None = None  # what a user must have for the ops that compile on first use
    mends: dict[str, str] = Field(default_factory=dict)
    requires: tuple[str, ...] = ()  # besides torch
    siblings: tuple[str, ...] = ()  # those of them that only a wheel of ours may meet
    extras: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # what each adds to `requires`
    smoke: SmokeKind | None = None  # which record is published

    # The verdict, written out for readers. Only `Catalog.with_facts` sets these.
    tested_on: str | None = None
    untested: str = ""  # why no GPU passed it
    failed: bool = False
    limits: tuple[str, ...] | None = None  # its known faults
    only_loaded: tuple[str, ...] = ()
    too_large: int = 0
    beside: tuple[str, ...] = ()  # the siblings' wheels with which it has passed
    turn: int = 0  # of two wheels for one torch, users get the one with the higher turn

    @property
    def verdict(self) -> Verdict:
        verdict = Verdict(
            outcome="passed" if self.tested_on else "not tested",
            reason=self.untested,
            tested_on=self.tested_on,
            known_faults=self.limits or (),
            only_loaded=self.only_loaded,
            too_large=self.too_large,
            beside=self.beside,
            turn=self.turn,
        )
        return verdict.changed(outcome="failed") if self.failed else verdict


class Entry(Model):
    """A file on a project's page. There are three kinds:

    - A wheel that we published has an `origin`.
    - A copy of one of torch's files has a `copy_key`.
    - Any other file was put there by others, who share the index with us.
    """

    name: str
    project: Name  # as in the index's URL
    version: str
    sha256: str | None = None
    size: int | None = None
    uploaded: AwareDatetime | None = None
    requires_python: str | None = None
    metadata_sha256: str | None = None
    yanked: str | None = None  # the reason, which may be empty
    origin: Origin | None = None
    # Of the other two kinds only:
    nested: bool = False  # lies in the project's folder
    link: str | None = None  # lies elsewhere, and this is its address as their page had it
    stamp: str | None = None  # tells when they replace it

    @classmethod
    def of(cls, manifest: Manifest, metadata: bytes, smoke: SmokeRecord | None) -> "Entry":
        assert manifest.wheel
        identity = identify(manifest.wheel.name)
        if not identity:
            raise Refused(f"{manifest.wheel.name} is not a valid name for a wheel")
        project, version = identity
        return cls(
            name=manifest.wheel.name,
            project=project,
            version=version,
            sha256=manifest.wheel.sha256,
            size=manifest.wheel.size,
            uploaded=datetime.now(UTC),
            requires_python=requires_python(metadata) or _oldest_python(manifest.wheel.name),
            metadata_sha256=digest_of(metadata),
            origin=Origin(
                python=manifest.python,
                branch=manifest.torch,
                torch=RequiredTorch.of(manifest),
                locked=manifest.lock.created,
                jit_only=manifest.jit_only,
                jit_needs=_jit_needs(manifest),
                mends=manifest.mends,
                requires=needs.requirements_of(manifest, metadata),
                siblings=needs.sibling_distributions(manifest, metadata),
                extras=needs.requirements_by_extra(manifest, metadata),
                smoke=_record_kind(smoke) if smoke else None,
            ),
        )

    @property
    def file(self) -> PinnedFile:
        return PinnedFile(url=quote(self.name), sha256=self.sha256, has_metadata=bool(self.metadata_sha256))

    @property
    def path(self) -> str:
        """Relative to the index."""
        return f"{self.project}/{self.name}" if self.nested else self.name

    @property
    def rank(self) -> Version:
        """Its version, by which pip and uv choose."""
        return parse_version(self.version)

    @property
    def is_offered(self) -> bool:
        """Whether it is ours, is not yanked, and has not failed."""
        return self.origin is not None and self.yanked is None and not self.origin.failed

    @property
    def copies(self) -> list[PinnedFile]:
        """The copies of torch's files that it needs."""
        return [file for file in self.origin.torch.all_files if file.copy_key] if self.origin else []

    @property
    def copy_key(self) -> str | None:
        """Its key under the root, if it is itself such a copy. A page lies one folder below its index."""
        return PinnedFile(url=self.link.removeprefix("../")).copy_key if self.link else None

    # The rest is only for wheels that we published.

    @property
    def our_origin(self) -> Origin:
        assert self.origin, f"{self.name} is not ours"
        return self.origin

    @property
    def our_sha256(self) -> str:
        assert self.sha256, f"{self.name} is not ours"
        return self.sha256

    @property
    def torch(self) -> RequiredTorch:
        return self.our_origin.torch

    @property
    def cell(self) -> IndexCell:
        origin = self.our_origin
        return IndexCell(self.project, origin.branch, origin.python)

    @property
    def stack(self) -> tuple[Version, Version]:
        """The ROCm and the torch that it is for."""
        return platform_and_torch(self.version, self.torch.version)

    @property
    def precedence(self) -> tuple[Version, Version, int, Version]:
        """A sort key. Users get the newest ROCm, then the newest torch, and then what was published last."""
        return *self.stack, self.our_origin.turn, self.rank

    def record(self, kind: str) -> str:
        """Where one of its records lies, relative to the index."""
        return record_path(self.name, self.our_sha256, kind)

    def fact(self, kind: Kind, staging: bool, number: int) -> Fact:
        return Fact.of_index(kind, self.name, self.our_sha256, staging, number)

    def with_torch(self, torch: RequiredTorch) -> "Entry":
        return self.changed(origin=self.our_origin.changed(torch=torch))

    def with_verdict(self, verdict: Verdict) -> "Entry":
        origin = self.our_origin.changed(
            tested_on=verdict.tested_on,
            untested=verdict.reason,
            failed=verdict.outcome == "failed",
            limits=verdict.known_faults or None,
            only_loaded=verdict.only_loaded,
            too_large=verdict.too_large,
            beside=verdict.beside,
            turn=verdict.turn,
        )
        return self.changed(origin=origin, yanked=verdict.yanked)


class Withdrawn(Model):
    """A wheel that left the index. Its name stays taken."""

    sha256: str
    why: Removal


class Catalog(Stored):
    revision: int = 0
    # The revision that last changed each project, and under "" the list of them. A page shows it, so that it never
    # returns to an earlier ETag, which would let a slow writer's condition hold.
    page_revisions: dict[str, int] = Field(default_factory=dict)
    projects: tuple[Name, ...] = ()  # those whose page exists, ours or not
    files: tuple[Entry, ...] = ()
    withdrawn: dict[str, Withdrawn] = Field(default_factory=dict)
    # By file name: those of the listed wheels, and of any that has ever failed or been yanked. The log has them all.
    facts: dict[str, tuple[Fact, ...]] = Field(default_factory=dict)
    logged: int | None = None  # the last change of the log that it includes. The first format had no log
    public_url: Url | None = None  # where the first format kept the root's address

    @classmethod
    def migrate(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        return first_format.migrated(document)

    def ours(self) -> list[Entry]:
        """The wheels that we published, yanked and failed ones too."""
        return [entry for entry in self.files if entry.origin]

    def offered(self) -> list[Entry]:
        """The best first."""
        offered = [entry for entry in self.files if entry.is_offered]
        return sorted(offered, key=lambda entry: entry.precedence, reverse=True)

    def current(self) -> dict[IndexCell, Entry]:
        """The wheel that users of each cell get."""
        return {entry.cell: entry for entry in reversed(self.offered())}

    def with_facts(self, staging: bool, facts: Iterable[Fact], entries: Iterable[Entry] = ()) -> "Catalog":
        """With these facts and these entries of ours, and with the verdicts that follow."""
        added = {entry.name: entry for entry in entries}
        # By the wheel's name, and then by the fact's id. An added entry is judged even without a new fact.
        news: dict[str, dict[str, Fact]] = {name: {} for name in added}
        for fact in facts:
            news.setdefault(fact.wheel, {})[fact.id] = fact

        files = self.by_name() | added
        withdrawn = dict(self.withdrawn)
        kept_facts = dict(self.facts)
        for name, new_facts in news.items():
            old_facts = {fact.id: fact for fact in kept_facts.pop(name, ())}
            all_facts = tuple((new_facts | old_facts).values())
            entry = files.get(name)
            sha256 = entry.sha256 if entry and entry.origin else _sha256_in_index(all_facts, staging)
            verdict = judge([fact for fact in all_facts if fact.sha256 == sha256], staging)
            if verdict.removed and sha256:
                files.pop(name, None)
                withdrawn[name] = Withdrawn(sha256=sha256, why=verdict.removed)
            elif entry and entry.origin:
                files[name] = entry.with_verdict(verdict)
                withdrawn.pop(name, None)
            if name in files or any(fact.kind in ("failed", "yanked") for fact in all_facts):
                kept_facts[name] = all_facts
        return self.with_files(files).changed(withdrawn=withdrawn, facts=kept_facts)

    def facts_of(self, name: str, sha256: str | None) -> list[Fact]:
        return [fact for fact in self.facts.get(name, ()) if fact.sha256 == sha256]

    def by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.files}

    def with_files(self, files: dict[str, Entry]) -> "Catalog":
        return self.changed(files=tuple(files[name] for name in sorted(files)))

    def with_copies_listed(self, except_in: Collection[str] = ()) -> "Catalog":
        """With just the copies that its wheels need. `except_in` names projects whose pages others keep."""
        needed = {file.copy_key: file for entry in self.files for file in entry.copies}
        files = {entry.name: entry for entry in self.files if not entry.copy_key or entry.copy_key in needed}
        for file in needed.values():
            if file.name not in files and file.project not in except_in:
                files[file.name] = Entry(
                    name=file.name,
                    project=file.project,
                    version=file.version,
                    sha256=file.sha256,
                    link=f"../{file.url}",
                )
        return self.with_files(files)

    def numbered_after(self, before: "Catalog") -> "Catalog":
        """With the next revision, also for each page that differs from `before`."""
        old, new = before.by_name(), self.by_name()
        touched = {entry.project for name, entry in (old | new).items() if _differ(old.get(name), new.get(name))}
        if self.projects != before.projects:
            touched.add("")
        revision = before.revision + 1
        return self.changed(revision=revision, page_revisions=before.page_revisions | dict.fromkeys(touched, revision))

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


def record_path(wheel: str, sha256: str, kind: str) -> str:
    """Named by the digest too, so a publisher that loses the race for a name leaves nothing in the winner's way."""
    return f"{RECORDS}{wheel}.{sha256[:16]}.{kind}.json"


def read_metadata(path: Path, name: str) -> bytes:
    """The METADATA of the wheel called `name`, if installers will accept it as that wheel's."""
    try:
        project, version, _, _ = parse_wheel_filename(name)
        metadata = metadata_of_wheel(path)
        headers = email.parser.BytesHeaderParser().parsebytes(metadata)
        if (canonicalize_name(str(headers["Name"])), Version(str(headers["Version"]))) != (project, version):
            raise ValueError(f"its METADATA says {headers['Name']} {headers['Version']}")
    except (ValueError, *DAMAGE) as error:
        raise Refused(f"{name} is not a valid wheel: {error}") from None
    return metadata


def _sha256_in_index(facts: Iterable[Fact], staging: bool) -> str | None:
    """Which bytes hold a name in this index. The other index may have other bytes under the same name."""
    return next((fact.sha256 for fact in facts if fact.staging == staging), None)


def _differ(old: Entry | None, new: Entry | None) -> bool:
    return old is not new and old != new  # most are the same object, which is much quicker to see


def _record_kind(smoke: SmokeRecord) -> SmokeKind:
    return "smoke" if smoke.outcome == "passed" else "smoke-not-tested"


def _jit_needs(manifest: Manifest) -> str | None:
    count = len(manifest.ops.jit) if manifest.ops else 0
    if not count:
        return None
    which = f"{count} of its ops compile" if count > 1 else "One of its ops compiles"
    tools = project_named(manifest.project).jit_needs or "a compiler for the GPU"
    return f"{which} on first use. This needs {tools}."


def _oldest_python(wheel: str) -> str | None:
    """What the tags say, for a project that declares no Requires-Python."""
    found = [re.fullmatch(r"cp3(\d+)", tag.interpreter) for tag in parse_wheel_filename(wheel)[3]]
    return f">=3.{min(int(match[1]) for match in found if match)}" if all(found) else None


def requires_python(metadata: bytes) -> str | None:
    value = email.parser.BytesHeaderParser().parsebytes(metadata)["Requires-Python"]
    return " ".join(str(value).split()) if value else None
