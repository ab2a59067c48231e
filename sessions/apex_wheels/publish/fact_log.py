"""`_facts/<family>/`: a numbered file for each change to a family's two indexes. Nothing ever deletes one.

A change has happened once its file is there. The catalogs follow from the log, so it outlives them, and whoever writes
next finishes the work of a command that was killed. Two writers cannot take one number, so each sees all before it.
"""

import re
from dataclasses import dataclass

from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.store import Store, parallel, parse_record
from apex_wheels.records.facts import Fact
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import Stored

FACTS = "_facts/"
_FILE_NAME = re.compile(r"(\d{8})\.json")


class DamagedCatalog(UsageError):
    """The catalog, or a part of the log that it lacks."""

    def __init__(self, where: str) -> None:
        super().__init__(f"{where} is damaged.", "`invoke verify-index --repair` rebuilds it.")


class Change(Stored):
    staging: bool = False  # the index that lists `entries`
    facts: tuple[Fact, ...] = ()
    entries: tuple[Entry, ...] = ()  # ours that are new there, or have changed

    @property
    def is_empty(self) -> bool:
        return not self.facts and not self.entries

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


@dataclass(frozen=True)
class FactLog:
    store: Store
    family: str
    forgiving: bool = False  # takes a damaged file for an empty one

    @property
    def folder(self) -> str:
        return f"{FACTS}{self.family}/"

    def key(self, number: int) -> str:
        return f"{self.folder}{number:08}.json"

    def append(self, number: int, change: Change) -> bool:
        """False if another writer has taken the number."""
        return self.store.put(self.key(number), change.to_bytes())

    def since(self, last: int) -> dict[int, Change]:
        changes = {}
        for number, change in self.read(last).items():
            if change is None and not self.forgiving:
                raise DamagedCatalog(f"{self.store.location}/{self.key(number)}")
            changes[number] = change or Change()
        return changes

    def read(self, after: int = 0) -> dict[int, Change | None]:
        """In order. None stands for a damaged file."""
        names = map(_FILE_NAME.fullmatch, self.store.listing(self.folder).files)
        numbers = sorted(int(name[1]) for name in names if name and int(name[1]) > after)
        return dict(zip(numbers, parallel(self._read, numbers), strict=True))

    def _read(self, number: int) -> Change | None:
        key = self.key(number)
        return parse_record(Change, self.store.content(key), f"{self.store.location}/{key}")
