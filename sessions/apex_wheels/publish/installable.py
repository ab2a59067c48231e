"""Whether an anonymous user can still install each wheel that an index offers. It downloads none of them."""

import sys
from collections.abc import Iterator, Sequence

from packaging.version import Version

from apex_wheels.plan.packages import applying, requirements_in
from apex_wheels.publish.catalog import Entry
from apex_wheels.publish.destination import Destination
from apex_wheels.publish.download import NotServed, Reply, probe
from apex_wheels.publish.index import FamilyIndex
from apex_wheels.publish.readback import is_private
from apex_wheels.publish.required_torch import PinnedFile, RequiredTorch
from apex_wheels.publish.store import parallel, parse_record
from apex_wheels.publish.torch_files import TorchFiles
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import ApexWheelsError, NotReady, StageFailed, UpstreamError
from apex_wheels.system.memo import Memo
from apex_wheels.system.uv import UvPip

_REBUILD = (
    "yank the wheel and build it against a torch that is still there. "
    "`publish --with-torch` keeps a copy of torch, so that this cannot happen to the next one"
)


class InstallCheck:
    def __init__(self, destination: Destination, index: FamilyIndex, torch_files: TorchFiles) -> None:
        self._index, self._timeout = index, destination.settings.timeout_seconds
        self._url = index.url(destination.base_url(index.store))
        self._private = is_private(destination, index)
        self._torch_files, self._memo = torch_files, Memo()
        self._ours: set[str] = set()  # lines name these by address, so no other index is asked for them
        self.located: dict[str, RequiredTorch] = {}  # for wheels whose catalog entry does not name torch's files

    def problems(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, ApexWheelsError]]:
        """Each error's hint says what to do."""

        def attempt(entry: Entry) -> ApexWheelsError | None:
            try:
                self._check(entry)
            except ApexWheelsError as error:
                return error
            return None

        self._ours = {entry.project for entry in entries if entry.origin}
        offered = [entry for entry in entries if entry.is_offered]
        return ((entry, error) for entry, error in zip(offered, parallel(attempt, offered), strict=True) if error)

    def _check(self, entry: Entry) -> None:
        self._open(entry.file)
        torch = self._located(entry)
        # Where a server cannot send part of a file, uv would read all of torch to learn what it requires.
        served_in_parts = [self._open(file) for file in torch.files or ()]
        named = {file.project for file in torch.files or ()} | self._ours
        if torch.preinstalled or Version(torch.version).local:  # then no default index is meant to have it
            named.add("torch")
        metadata = self._index.store.content(f"{self._index.folder}{entry.name}.metadata")
        python = entry.cell.python
        lines = applying(requirements_in(metadata, entry.name), python, but=named)
        if all(served_in_parts):
            lines += [f"{torch.with_extras(file.project)} @ {file.address(self._url)}" for file in torch.files or ()]
        if lines:
            self._memo((python, *lines), lambda: _resolve(lines, python, self._timeout))

    def _located(self, entry: Entry) -> RequiredTorch:
        """The wheel's torch. If the entry lacks the addresses of its files, the published manifest leads to them."""
        if not entry.torch.unlocated:
            return entry.torch
        path = entry.record("manifest")
        found = self._index.store.read(self._index.folder + path)
        if not found:
            return entry.torch
        manifest = parse_record(Manifest, found[0], path)
        if not manifest:
            raise StageFailed("its manifest is damaged", "delete that, and publish its result folder again")
        try:
            self.located[entry.name] = self._torch_files.locate(manifest)
        except NotReady as error:
            raise StageFailed(error.cause, _REBUILD) from None
        return self.located[entry.name]

    def _open(self, file: PinnedFile) -> bool:
        """Fails unless a stranger gets the file and any promised metadata. Says whether its server sends parts."""
        key = file.copy_key or ""
        if key and self._memo(key, lambda: self._index.store.digest(key)) not in (None, file.sha256):
            raise StageFailed(f"the copy {key} has changed", "delete it, and copy it again with `publish --with-torch`")
        if self._private and not file.is_upstream:
            return False

        def first_byte(url: str) -> Reply:
            try:
                return probe(url, self._timeout)
            except NotServed as error:
                if file.is_upstream and error.absent:
                    raise StageFailed(f"it needs {file.project} {file.version}, and {error.cause}", _REBUILD) from None
                lost = ", or copy it again with `publish --with-torch`" if file.copy_key else ""
                raise StageFailed(error.cause, f"let anonymous users read that file{lost}") from None

        url = file.address(self._url)
        if file.has_metadata:
            self._memo(f"{url}.metadata", lambda: first_byte(f"{url}.metadata"))
        reply = self._memo(url, lambda: first_byte(url))
        if file.size and reply.size not in (None, file.size):
            raise StageFailed(f"it needs {file.project} {file.version}, and {url} is another file now", _REBUILD)
        return reply.allows_ranges


def _resolve(lines: Sequence[str], python: str, timeout: int) -> None:
    arguments = ["compile", "requirements.txt", "--quiet", "--python", sys.executable, "--python-version", python]
    result = UvPip({"requirements.txt": lines}, timeout).run(*arguments)
    said = " ".join(result.tail().split())
    if "No solution found" in result.stderr:
        raise StageFailed(f"its requirements cannot be met: {said}", "yank the wheel, or provide what is missing")
    if not result.ok:
        raise UpstreamError(f"its requirements could not be resolved: {said}", "check the network, and try again")
