"""The base of every setting and stored record."""

import contextlib
import json
import re
import tomllib
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainSerializer,
    StringConstraints,
    ValidationError,
    model_validator,
)

from apex_wheels.system.errors import NewerFormat, UsageError
from apex_wheels.system.redaction import redact
from apex_wheels.system.workspace import write_atomic

SCHEMA_VERSION = 2
MAX_RECORD_BYTES = 64 * 2**20
MAX_TOML_BYTES = 2**20


def _requirement(text: str) -> str:
    try:
        Requirement(_can_be_redacted(text))
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement such as setuptools<82") from None
    return text


def _can_be_redacted(url: str) -> str:
    if re.search(r"://[^/:@\[]*:(?!\d+/)[^@]*[/?#\s][^@]*@", url):
        raise ValueError("a /, ?, # or space in the URL's password must be percent-encoded, as in %2F")
    return url


RequirementLine = Annotated[str, AfterValidator(_requirement)]
# Usable in memory, and without its credentials wherever it is written.
Url = Annotated[str, AfterValidator(_can_be_redacted), PlainSerializer(redact, return_type=str)]
# Safe as one part of a path, and as a command's argument.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$", max_length=250)]


def _inside_tree(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or text.startswith("-"):
        raise ValueError(f"{text!r} is not a path inside the source tree")
    return str(path)


TreePath = Annotated[str, AfterValidator(_inside_tree)]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, defer_build=True)

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Stored(Model):
    """A JSON file that every later release must open. A format that changes overrides `schema_version`'s default."""

    schema_version: int = SCHEMA_VERSION

    @classmethod
    def current_version(cls) -> int:
        return int(cls.model_fields["schema_version"].default)

    @classmethod
    def migrate(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        """A document of `version` in the shape of the next version. A new field with a default needs nothing here."""
        return document

    @model_validator(mode="before")
    @classmethod
    def _in_current_shape(cls, document: Any) -> Any:
        """As a validator, this also reaches a record that lies inside another."""
        if not isinstance(document, dict) or "schema_version" not in document:
            return document
        stored, current = document["schema_version"], cls.current_version()
        if stored not in range(1, current + 1):
            raise ValueError(f"schema_version {stored!r} is not one from 1 to {current}")
        for version in range(int(stored), current):
            document = cls.migrate(document, version)
        return document | {"schema_version": current}

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), str(path))

    @classmethod
    def parse(cls, document: Any, origin: str) -> Self:
        found = document.get("schema_version") if isinstance(document, dict) else None
        if not isinstance(found, int):
            raise UsageError(f"{origin} has no number as its schema_version.", "Check that it is the right file.")
        cls._refuse_newer(found, origin)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise UsageError(f"{origin} is not a valid {cls.__name__}:\n{list_mistakes(error)}") from None

    @classmethod
    def _refuse_newer(cls, found: int, origin: str) -> None:
        if found > cls.current_version():
            raise NewerFormat(
                f"{origin} has schema_version {found}, and this release reads up to {cls.current_version()}.",
                "A newer apex-wheels wrote it, so it was left as it is. Upgrade apex-wheels.",
            )

    def replace_file(self, path: Path) -> None:
        """Write over an earlier record that nothing has read, unless a newer release wrote that."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            self._refuse_newer(json.loads(path.read_bytes())["schema_version"], str(path))
        self.write(path)

    def to_bytes(self) -> bytes:
        """Every record is written through here, so none holds a credential, whichever field it came in."""
        return redact(self.model_dump_json(indent=2)).encode() + b"\n"

    def write(self, path: Path) -> None:
        write_atomic(path, self.to_bytes())


def read_text(path: Path, limit: int) -> str:
    """A file that a person may have saved, of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise UsageError(f"{path} is larger than the limit of {limit:,} bytes.", "Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_RECORD_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def list_mistakes(error: ValidationError) -> str:
    """One line for each wrong key."""
    lines = []
    for problem in error.errors()[:20]:
        key = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "unknown key"
        elif problem["type"] == "string_type":
            message += ' (put it in quotes, as in "3.10")'
        elif problem["type"] == "tuple_type":
            message = 'should be a list, as in ["a", "b"]'
        lines.append(f"  {key}: {message}" if key else f"  {message}")
    return "\n".join(lines)
