"""Remote repositories, and the bare copies of them that all cells and work folders share."""

import logging
import re
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from apex_wheels.system import dead_hosts, process
from apex_wheels.system.errors import ApexWheelsError, StageFailed, UpstreamError, UsageError
from apex_wheels.system.git import LOCAL, git, remove_stale_locks, try_git
from apex_wheels.system.workspace import exclusive, fingerprint

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_FILE_BYTES = 2**20  # of a file that planning reads, such as related_commits or setup.py
_MIRROR_HINT = (
    "Check the network. To use a mirror, run `git config --global url.<mirror>.insteadOf <origin>`, "
    "or set `origin` under [projects.<name>] in apex-wheels.toml."
)
_SLOW_HINT = "If it is only slow, raise `patience_seconds` under [environment]."
_LOGIN_HINT = "Run the command on a terminal to be asked, set up a git credential helper or an ssh key, or check them."
_LOGIN_FAILURE = re.compile(r"could not read (Username|Password)|Authentication failed|Permission denied \(|Host key")
_SSH_ADDRESS = re.compile(r"(git\+)?ssh://|[^/:]+:(?!//)")
_one_prompt_at_a_time = threading.Lock()


@dataclass(frozen=True)
class GitCache:
    folder: Path
    patience_seconds: int
    with_credentials: Callable[[str], str] = str  # adds the login that a lock leaves out of an address

    def whole(self, url: str) -> "Repository":
        return Repository(self, url, self.folder / fingerprint(url))

    def shallow(self, url: str) -> "Repository":
        return Repository(self, url, self.folder / fingerprint(url, "shallow"), ("--depth=1",))

    def single_files(self, url: str) -> "Repository":
        """Holds no history and no file until it is read: PyTorch is too big to fetch for one file."""
        return Repository(self, url, self.folder / fingerprint(url, "files"), ("--depth=1", "--filter=blob:none"))

    def commits_only(self, url: str) -> "Repository":
        return Repository(self, url, self.folder / fingerprint(url, "commits"), ("--filter=tree:0",))

    def list_refs(self, url: str, wanted: str, pattern: str | None = None) -> dict[str, str]:
        """Branches and tags of a remote, or its refs that match `pattern`, with their commits."""
        selection = ("--", url, pattern) if pattern else ("--heads", "--tags", "--", url)
        listed = self.ask(url, wanted, None, "ls-remote", *selection)
        rows = (line.split("\t") for line in listed.splitlines())
        refs = {name: commit for commit, name in rows}
        # An annotated tag has an id of its own. Its commit is listed under `name^{}`.
        return {name: refs.get(f"{name}^{{}}", commit) for name, commit in refs.items()}

    def ask(self, url: str, wanted: str, folder: Path | None, *arguments: str, log: Path | None = None) -> str:
        """The output of a git command that talks to `url`."""
        # Repositories of one host may be rewritten to different mirrors.
        address = git(folder, "ls-remote", "--get-url", "--", url)
        failure = f"Cannot get {wanted} from {url}:\n"
        no_answer = UpstreamError(f"{failure}no answer in {self.patience_seconds} s", f"{_SLOW_HINT} {_MIRROR_HINT}")
        if dead_hosts.is_silent(address):
            raise no_answer
        result = self._talk(address, folder, arguments, log)
        dead_hosts.note(address, answered=not result.timed_out)
        if result.timed_out:
            raise no_answer
        if "not our ref" in result.stderr:
            raise UpstreamError(
                f"{url} does not have {wanted}.", "Check the commit id and the origin. A mirror may be out of date."
            )
        if not result.ok:
            hint = _LOGIN_HINT if _LOGIN_FAILURE.search(result.stderr) else _MIRROR_HINT
            raise UpstreamError(failure + result.tail(5), hint)
        return result.stdout

    def _talk(
        self, address: str, folder: Path | None, arguments: tuple[str, ...], log: Path | None
    ) -> process.Finished:
        """Git gets the terminal only where it may have to ask, since a person's typing must not be timed."""
        may_ask = process.has_terminal()
        # Without a terminal ssh tries empty passwords, which a server counts as failed logins.
        if not (may_ask and _SSH_ADDRESS.match(address)):
            result = try_git(folder, *arguments, idle_timeout=self.patience_seconds, log=log)
            if not (may_ask and "terminal prompts disabled" in result.stderr):
                return result
        with _one_prompt_at_a_time:
            return try_git(folder, *arguments, log=log, terminal=True)


@dataclass(frozen=True)
class Repository:
    """A bare copy of one remote."""

    cache: GitCache
    url: str
    path: Path
    fetch_options: tuple[str, ...] = ()

    def use(self, work: Callable[[], T]) -> T:
        """Do `work` while no other run changes the copy. If it fails because the copy is damaged, start afresh."""
        with exclusive(self.path):
            self._create_if_absent()
            try:
                return work()
            except ApexWheelsError:
                if try_git(self.path, "fsck", "--no-dangling", "--no-progress").ok:
                    raise
            logger.warning("The cached copy of %s is damaged, so it is fetched again", self.url)
            shutil.rmtree(self.path)
            self._create_if_absent()
            return work()

    def read(self, commit: str, name: str, wanted: str) -> bytes | None:
        """One file of a commit; None if there is no such file."""

        def read() -> bytes | None:
            self.fetch(commit, wanted)
            if not git(self.path, "ls-tree", commit, "--", name):
                return None
            refuse_large(int(self._remote(wanted, "cat-file", "-s", f"{commit}:{name}")), f"{name} of {self.url}")
            return self._remote(wanted, "cat-file", "blob", f"{commit}:{name}").encode(errors="surrogateescape")

        return self.use(read)

    def find(self, abbreviation: str) -> str:
        """The full id of an abbreviated commit."""

        def find() -> str:
            self._remote(abbreviation, "fetch", *self._fetch_flags, "origin", "+refs/heads/*:refs/remotes/origin/*")
            found = try_git(self.path, "rev-parse", "--quiet", "--verify", f"{abbreviation}^{{commit}}")
            if not found.ok:
                raise UsageError(f"{self.url} has no single commit {abbreviation}.", "Give the full commit id.")
            return found.stdout.strip()

        return self.use(find)

    # These are for the work that `use` is given.

    def fetch(self, commit: str, wanted: str, log: Path | None = None) -> None:
        """Make sure that the commit is here. Its ref is written last, so it marks a complete fetch."""
        if not self.holds(commit):
            self._remote(wanted, "fetch", *self._fetch_flags, "origin", f"+{commit}:{kept_ref(commit)}", log=log)

    def holds(self, object_id: str) -> bool:
        return self.path.exists() and try_git(self.path, "show-ref", "--quiet", "--verify", kept_ref(object_id)).ok

    def copy_into(self, tree: Path, object_id: str, log: Path | None, *, with_history: bool = False) -> None:
        """Make a commit that is held here the FETCH_HEAD of another repository."""
        options = ["--quiet", "--no-tags", "--update-shallow", *([] if with_history else ["--depth=1"])]
        git(tree, "fetch", *options, self.path, kept_ref(object_id), env=LOCAL, log=log)

    def _create_if_absent(self) -> None:
        if not self.path.exists():
            partial = self.path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            git(None, "init", "--quiet", "--bare", "--template=", partial)
            partial.rename(self.path)
        remove_stale_locks(self.path)

    @property
    def _fetch_flags(self) -> tuple[str, ...]:
        return ("--progress", "--no-tags", "--update-shallow", *self.fetch_options)

    def _remote(self, wanted: str, *arguments: str, log: Path | None = None) -> str:
        # The URL is given for each command, so that credentials in it are never stored.
        url = self.cache.with_credentials(self.url)
        return self.cache.ask(url, wanted, self.path, "-c", f"remote.origin.url={url}", *arguments, log=log)


def refuse_large(size: int, title: str) -> None:
    """Call this before a file is read into memory."""
    if size > MAX_FILE_BYTES:
        raise StageFailed(f"{title} is larger than the limit of {MAX_FILE_BYTES:,} bytes.", "Is it the right file?")


def kept_ref(object_id: str) -> str:
    return f"refs/kept/{object_id}"
