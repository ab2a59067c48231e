"""An sdist as a source. Its files become one commit in the cache, the same on every machine."""

import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import parse_sdist_filename

from apex_wheels.records.lock import Source
from apex_wheels.system.errors import StageFailed, UpstreamError, UsageError
from apex_wheels.system.git import git
from apex_wheels.system.git_cache import GitCache, Repository, kept_ref
from apex_wheels.system.simple_index import files_on_default_index
from apex_wheels.system.uv import certificates
from apex_wheels.system.workspace import sha256_of, write_atomic

ON_INDEX = "index:"  # and then a file's name. Each machine takes it from its own default index
MAX_BYTES = 4 * 2**30  # packed or unpacked
MAX_FILES = 200_000
_NO_CONVERSIONS = b"* -text -filter -ident -working-tree-encoding\n"


@dataclass(frozen=True)
class _Member:
    name: str
    content: IO[bytes] | str  # or where a link leads
    size: int = 0
    mode: int = 0


def is_sdist(address: str) -> bool:
    return re.search(r"\.(tar(\.gz|\.bz2|\.xz)?|tgz|zip)([?#].*)?$", address, re.IGNORECASE) is not None


def sdist_source(address: str, sha256: str | None, cache: GitCache) -> Source:
    """Without a hash, whatever lies at the address now is taken, and counts as given by hand."""
    repository = cache.whole(address)
    commit, found = repository.use(lambda: import_sdist(repository, sha256))
    return Source(repo=address, commit=commit, chosen_by="pin" if sha256 else "user", sha256=found)


def import_sdist(repository: Repository, sha256: str | None) -> tuple[str, str]:
    """The commit, and the file's hash. This is work for `Repository.use`."""
    if not (sha256 and repository.holds(sha256)):
        with tempfile.TemporaryDirectory(dir=repository.path) as scratch:
            file = _obtain(repository, Path(scratch, "download"))
            found = sha256_of(file)
            if sha256 not in (None, found):
                raise StageFailed(
                    f"{repository.url} has the SHA-256 {found}, but {sha256} is expected.",
                    "It is not the file that the recipe, the index or the lock names, so nothing of it was used.",
                )
            sha256 = found
            if not repository.holds(sha256):
                _commit(repository, _unpack(file, Path(scratch, "files"), repository.url), sha256)
    return git(repository.path, "rev-parse", kept_ref(sha256)), sha256


def _obtain(repository: Repository, download: Path) -> Path:
    address = repository.url
    if address.startswith(ON_INDEX):
        address = _address_on_index(address.removeprefix(ON_INDEX), repository.cache.patience_seconds)
    if not address.lower().startswith(("http://", "https://")):
        path = Path(url2pathname(urlsplit(address).path) if address.startswith("file:") else address)
        if not path.is_file():
            raise UsageError(f"There is no sdist at {path}.", "Give its path or its http(s) address.")
        return path
    import requests

    url, patience = repository.cache.with_credentials(address), repository.cache.patience_seconds
    headers = {"Accept-Encoding": "identity"}
    try:
        with requests.get(url, headers=headers, timeout=patience, stream=True, verify=certificates()) as response:
            response.raise_for_status()
            response.raw.headers.pop("Content-Encoding", None)  # some servers say this of every .tar.gz
            with download.open("wb") as stream:
                for block in response.iter_content(2**20):
                    stream.write(block)
                    _check_size(address, stream.tell())
    except requests.RequestException as error:
        raise UpstreamError(f"Cannot download {address}:\n{error}", "Check the address and the network.") from None
    return download


def _address_on_index(filename: str, patience_seconds: int) -> str:
    files = files_on_default_index(parse_sdist_filename(filename)[0], patience_seconds)
    if listed := [file.url for file in files if file.filename == filename]:
        return listed[0]
    raise UpstreamError(f"The default index does not have {filename}.", "Check pip's or uv's settings, or lock again.")


def _unpack(file: Path, folder: Path, address: str) -> Path:
    """Returns the project's root. tarfile's own filters need Python 3.11.4, which Debian 12 lacks."""
    folder.mkdir()
    total = 0
    try:
        for count, member in enumerate(_members(file), 1):
            _check_size(address, total := total + member.size, count)
            path = folder / member.name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"{address} holds {member.name!r}, which leads out of the archive.")
            if ".git" in PurePosixPath(member.name).parts:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(member.content, str):
                path.symlink_to(member.content)
            else:
                with path.open("wb") as stream:
                    shutil.copyfileobj(member.content, stream)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError):
        raise UsageError(f"{address} is not a whole tar or zip archive.", "Download it again.") from None
    tops = [path for path in folder.iterdir() if path.name != "__MACOSX" and not path.name.startswith("._")]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() and not tops[0].is_symlink() else folder


def _members(file: Path) -> Iterator[_Member]:
    if tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            for entry in tar:
                if entry.issym():
                    yield _Member(entry.name, entry.linkname)
                elif content := tar.extractfile(entry):
                    size = tar.getmember(entry.linkname).size if entry.islnk() else entry.size
                    yield _Member(entry.name, content, size, entry.mode)
        return
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                yield _Member(info.filename, archive.open(info), info.file_size, info.external_attr >> 16)


def _check_size(address: str, size: int, files: int = 0) -> None:
    if size > MAX_BYTES or files > MAX_FILES:
        raise UsageError(f"{address} is over the limit for an sdist: {MAX_BYTES >> 30} GiB and {MAX_FILES:,} files.")


def _commit(repository: Repository, root: Path, sha256: str) -> None:
    write_atomic(repository.path / "info" / "attributes", _NO_CONVERSIONS)
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_DIR": str(repository.path), "GIT_WORK_TREE": str(root), "GIT_INDEX_FILE": f"{scratch}/index"}
        git(root, "add", "--all", "--force", env=env)
        tree = git(root, "write-tree", env=env)
    commit = git(repository.path, "commit-tree", tree, "-m", "Unpack the sdist", "-m", f"SHA-256: {sha256}")
    for name in (commit, sha256):
        git(repository.path, "update-ref", kept_ref(name), commit)
