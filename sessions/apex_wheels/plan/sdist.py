"""An sdist as a source. Its files become one commit in the cache, the same on every machine."""

import re
import tempfile
from pathlib import Path

from packaging.utils import parse_sdist_filename

from apex_wheels.records.lock import Source
from apex_wheels.system import archives, web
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
                root = _unpack(file, Path(scratch, "files"), repository.url)
                _commit(repository, root, sha256)
    return git(repository.path, "rev-parse", kept_ref(sha256)), sha256


def _obtain(repository: Repository, download: Path) -> Path:
    """The sdist as a file on this machine. One from the web is written to `download`."""
    address = repository.url
    if address.startswith(ON_INDEX):
        address = _address_on_index(address.removeprefix(ON_INDEX), repository.cache.patience_seconds)
    if not address.lower().startswith(("http://", "https://")):
        path = web.local_path(address) or Path(address)
        if not path.is_file():
            raise UsageError(f"There is no sdist at {path}.", "Give its path or its http(s) address.")
        return path
    with web.get(
        repository.cache.with_credentials(address),
        "Check the address and the network.",
        headers={"Accept-Encoding": "identity"},
        timeout=repository.cache.patience_seconds,
        verify=certificates(),
    ) as response:
        response.raise_for_status()
        response.raw.headers.pop("Content-Encoding", None)  # some servers say this of every .tar.gz
        with download.open("wb") as stream:
            for block in web.blocks(response):
                stream.write(block)
                if stream.tell() > MAX_BYTES:
                    raise UsageError(f"{address} is over the limit of {MAX_BYTES:,} bytes for an sdist.")
    return download


def _address_on_index(filename: str, patience_seconds: int) -> str:
    files = files_on_default_index(parse_sdist_filename(filename)[0], patience_seconds)
    if listed := [file.url for file in files if file.filename == filename]:
        return listed[0]
    raise UpstreamError(f"The default index does not have {filename}.", "Check pip's or uv's settings, or lock again.")


def _unpack(file: Path, folder: Path, address: str) -> Path:
    """Returns the project's root."""
    try:
        archives.unpack(file, folder, MAX_BYTES, MAX_FILES)
    except archives.BadArchive as error:
        raise UsageError(f"{address} {error}.", "Check that it is the right file, or download it again.") from None
    tops = [path for path in folder.iterdir() if path.name != "__MACOSX" and not path.name.startswith("._")]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() and not tops[0].is_symlink() else folder


def _commit(repository: Repository, root: Path, sha256: str) -> None:
    write_atomic(repository.path / "info" / "attributes", _NO_CONVERSIONS)
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_DIR": str(repository.path), "GIT_WORK_TREE": str(root), "GIT_INDEX_FILE": f"{scratch}/index"}
        git(root, "add", "--all", "--force", env=env)
        tree = git(root, "write-tree", env=env)
    commit = git(repository.path, "commit-tree", tree, "-m", "Unpack the sdist", "-m", f"SHA-256: {sha256}")
    for name in (commit, sha256):
        git(repository.path, "update-ref", kept_ref(name), commit)
