"""Finds the files of torch and ROCm that a wheel runs with, and keeps copies of them under a channel's root.

An installer that is given two indexes takes a package from either, so our install lines name each of these by its URL.
"""

import functools
import hashlib
import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from apex_wheels.plan.config import Config
from apex_wheels.plan.packages import best_file, only_from_torch_index
from apex_wheels.plan.torch_sources.installing import pins_for, versions_in
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.publish.addresses import may_be_named
from apex_wheels.publish.download import opened, probe
from apex_wheels.publish.file_names import identify
from apex_wheels.publish.required_torch import COPIES, TO_ROOT, PinnedFile, RequiredTorch
from apex_wheels.publish.store import MAX_FILE_BYTES, LocalFile, Store
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import NotReady, UpstreamError
from apex_wheels.system.memo import Memo
from apex_wheels.system.simple_index import IndexFile, SimpleIndex
from apex_wheels.system.workspace import sha256_of

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30  # where there are no settings


@dataclass(frozen=True)
class _Pin:
    project: str
    version: Version
    hashes: frozenset[str]

    def allows(self, sha256: str | None) -> bool:
        return not sha256 or not self.hashes or sha256 in self.hashes

    @property
    def is_compiler(self) -> bool:
        return self.project.endswith("-devel")

    def at(self, url: str, sha256: str | None = None) -> PinnedFile:
        link = urlsplit(url)
        locked = next(iter(self.hashes)) if len(self.hashes) == 1 else None
        url = link._replace(path=quote(unquote(link.path)), query="").geturl()  # S3 reads a bare `+` as a space
        return PinnedFile(url=url, sha256=sha256 or locked)


class TorchFiles:
    """Asks each index once. Without a store it knows of no copies, and without settings of no passwords."""

    def __init__(self, store: Store | None = None, config: Config | None = None) -> None:
        self._store, self._config = store, config
        self._patience = config.environment.patience_seconds if config else _PATIENCE_SECONDS
        self._memo = Memo()
        self._found: dict[str, tuple[str, _Pin]] = {}  # by a file's address: the link that fetches it, and its pin

    def locate(self, manifest: Manifest) -> RequiredTorch:
        """The wheel's torch with its files. A copy that the root has already comes before the original."""
        torch, own = RequiredTorch.of(manifest), manifest.torch_wheel
        index = torch.index or ""

        def find(pin: _Pin) -> PinnedFile | None:
            try:
                return self._find(index, pin, manifest.python)
            except UpstreamError:
                # The lock may have found a Triton without a local version on the default index.
                if pin.is_compiler or (pin.project == TRITON and not pin.version.local):
                    return None
                raise

        pins = _pins(manifest) if index else []
        if not pins and not own:
            return torch
        files = [PinnedFile(url=quote(own.name), sha256=own.sha256)] if own else []
        files += filter(None, (find(pin) for pin in pins if not pin.is_compiler))
        compilers = (find(pin) for pin in pins if pin.is_compiler and manifest.ops and manifest.ops.jit)
        return torch.changed(files=tuple(files), compiler=next(compilers, None))

    def may_name_address(self, url: str) -> bool:
        return may_be_named(url, self._config)

    def may_name(self, torch: RequiredTorch) -> bool:
        """Whether a public page may hold its addresses. A signed link would also expire."""
        upstream = [file.url for file in torch.all_files if file.is_upstream]
        signed = any(urlsplit(self._found[url][0]).query for url in upstream if url in self._found)
        return not signed and all(map(self.may_name_address, filter(None, [torch.index, *upstream])))

    def confirm(self, torch: RequiredTorch) -> None:
        """Raises unless a stranger gets each file that lies upstream. An index may still list one that is gone."""
        for file in torch.all_files:
            if file.is_upstream:
                self._memo(("served", file.url), functools.partial(probe, file.url, self._patience))

    def copy(self, torch: RequiredTorch) -> RequiredTorch:
        """The same torch, once every file has a copy."""
        keys = keys_to_copy(torch)

        def copied(file: PinnedFile) -> PinnedFile:
            return self._copy(file, keys[file], torch.index or "") if file in keys else file

        return torch.changed(
            files=torch.files and tuple(map(copied, torch.files)), compiler=torch.compiler and copied(torch.compiler)
        )

    def vetted(self, torch: RequiredTorch) -> RequiredTorch:
        """As a catalog may hold it, once its files are copies or public."""
        return torch.changed(index=torch.index if self.may_name_address(torch.index or "") else None, vetted=True)

    def _find(self, index: str, pin: _Pin, python: str) -> PinnedFile:
        copies = self._memo(("copies", index), lambda: self._copies(index))
        copied = [file for file in copies.get(pin.project, ()) if file.version == pin.version]
        if found := best_file(copied, python):
            return self._checked(found.url, pin)
        reader = self._memo(("index", index), lambda: SimpleIndex(self._with_login(index), self._patience))
        offered = [file for file in reader.files(pin.project) if file.version == pin.version]
        found = best_file(offered, python)
        if not found:
            raise NotReady(f"{index} no longer has {pin.project} {pin.version} for Python {python}.")
        if not pin.allows(found.sha256):
            raise NotReady(f"{found.url} is no longer the file that the lock names.")
        file = pin.at(found.url, found.sha256).changed(has_metadata=found.has_metadata or None)
        link = urlsplit(file.url)._replace(query=urlsplit(found.url).query).geturl()
        self._found[file.url] = link, pin
        return file.changed(size=reader.facts(replace(found, url=link)).size) if file.sha256 else file

    def _copies(self, index: str) -> dict[str, list[IndexFile]]:
        """By project. Each one's `url` is its key."""
        found: dict[str, list[IndexFile]] = {}
        if not self._store:
            return found
        folder = _folder_of(index)
        for name in self._store.listing(folder).files:
            if identity := identify(name):
                tags = parse_wheel_filename(name)[3] if name.endswith(".whl") else frozenset()
                file = IndexFile(name, folder + name, Version(identity[1]), tags, None, False, False)
                found.setdefault(identity[0], []).append(file)
        return found

    def _copy(self, file: PinnedFile, key: str, index: str) -> PinnedFile:
        as_listed = _Pin(file.project, Version(file.version), frozenset(filter(None, [file.sha256])))
        link, pin = self._found.get(file.url, (file.url, as_listed))

        def transfer() -> None:
            assert self._store
            if self._store.stat(key):
                return
            logger.info("Copying %s", file.name)
            url = link
            if urlsplit(url)[:2] == urlsplit(index)[:2]:
                url = urlsplit(url)._replace(netloc=urlsplit(self._with_login(index)).netloc).geturl()
            with tempfile.TemporaryDirectory(prefix="apex-wheels-") as folder:
                path = Path(folder, "download")
                with opened(url, self._patience, anonymous=False) as reply, path.open("wb") as stream:
                    for chunk in reply.chunks:
                        stream.write(chunk)
                        if stream.tell() > MAX_FILE_BYTES:
                            raise UpstreamError(f"{file.url} is larger than the limit of 5 GiB.")
                sha256 = sha256_of(path)
                if file.sha256 not in (None, sha256) or not pin.allows(sha256):
                    raise UpstreamError(f"{file.url} does not have the SHA-256 that the lock or its index names.")
                self._store.add(key, LocalFile(path, sha256))

        self._memo(("copy", key), transfer)
        return self._checked(key, pin)

    def _checked(self, key: str, pin: _Pin) -> PinnedFile:
        sha256 = self._memo(("digest", key), lambda: self._store and self._store.digest(key))
        if not sha256 or not pin.allows(sha256):
            raise UpstreamError(f"The copy {key} is not the file that the lock names. Delete it, and publish again.")
        return PinnedFile(url=TO_ROOT + quote(key), sha256=sha256)

    def _with_login(self, index: str) -> str:
        return self._config.with_credentials(index) if self._config else index


def keys_to_copy(torch: RequiredTorch) -> dict[PinnedFile, str]:
    """Where the files that still lie upstream would go."""
    return {file: _folder_of(torch.index or "") + file.name for file in torch.all_files if file.is_upstream}


def _folder_of(index: str) -> str:
    """One for each upstream index: AMD's per-family indexes hold different bytes under the same names."""
    return f"{COPIES}{hashlib.sha256(index.rstrip('/').encode()).hexdigest()[:12]}/"


def _pins(manifest: Manifest) -> list[_Pin]:
    """What the lock took from torch's index for this cell."""
    packages = manifest.lock.packages_of(manifest.matrix_cell)
    pins = pins_for(packages, manifest.python)
    found = []
    for name, version in versions_in(packages, manifest.python).items():
        if only_from_torch_index(name) and _serves(name, manifest.family.chips):
            hashes = pins[name][1] or filter(None, [packages.first_hashes.get(name)])
            found.append(_Pin(name, version, frozenset(each.removeprefix("sha256:") for each in hashes)))
    return found


def _serves(project: str, chips: tuple[str, ...]) -> bool:
    """A lock may hold every family's device packages. One is for a chip (gfx942), or for several (gfx110x, gfx12-0)."""
    target = project.partition("-device-")[2].replace("-", "").removesuffix("x")
    return any(chip.startswith(target) for chip in chips)
