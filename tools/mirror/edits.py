"""Changes to a downloaded source. Each fails if its place is not there, so none is lost in silence."""

import re
from dataclasses import dataclass
from pathlib import Path

from tools.mirror.cache import MirrorError


@dataclass
class Source:
    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "Source":
        return cls(path.name, path.read_text(encoding="utf-8"))

    def replace(self, old: str, new: str) -> "Source":
        return self.substitute(re.escape(old), new.replace("\\", r"\\"))

    def substitute(self, pattern: str, new: str) -> "Source":
        text, count = re.subn(pattern, new, self.text, flags=re.DOTALL)
        if not count:
            raise MirrorError(f"{self.name} has no {pattern!r}.")
        return Source(self.name, text)

    def part(self, pattern: str) -> str:
        found = re.search(pattern, self.text, flags=re.DOTALL)
        if not found:
            raise MirrorError(f"{self.name} has no {pattern!r}.")
        return found[0]

    def plus(self, text: str) -> "Source":
        return Source(self.name, self.text + text)

    def write(self, folder: Path, name: str = "") -> None:
        (folder / (name or self.name)).write_text(self.text, encoding="utf-8")
