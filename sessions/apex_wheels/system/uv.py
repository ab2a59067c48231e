"""Running uv on the user's own default index, with a torch index beside it if need be."""

import configparser
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from platformdirs import site_config_dir, user_config_path

from apex_wheels.system import process
from apex_wheels.system.errors import StageFailed, UsageError
from apex_wheels.system.redaction import redact

# These would get round the lock or its hashes.
_IGNORED = ("UV_OVERRIDE", "UV_EXCLUDE", "UV_NO_VERIFY_HASHES", "UV_REQUIRE_HASHES")
# These apply when a lock is made, but not when it is installed.
_FOR_LOCKING = ("UV_CONSTRAINT", "UV_EXCLUDE_NEWER", "UV_EXCLUDE_NEWER_PACKAGE")
_CHOOSING = ("index", "extra-index-url", "find-links", "index-strategy", "resolution", "prerelease", "torch-backend")


def uv_program() -> str:
    with contextlib.suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    if found := shutil.which("uv"):
        return found
    raise StageFailed("uv is not installed.", "Run `pip install uv`.")


def install_wheels(python: Path, wheels: Sequence[Path], *options: str | Path, log: Path | None = None) -> None:
    """Installs these files alone. uv would take a `;` in a path for a marker, so it gets URLs."""
    alone = ("--no-config", "--no-cache", "--no-index", "--no-deps")
    urls = [wheel.absolute().as_uri() for wheel in wheels]
    process.run([uv_program(), "pip", "install", *alone, "--python", python, *options, *urls], log=log)


def uv_environment() -> dict[str, str]:
    """uv does not read pip's settings, and many companies have set only those."""
    environment = {**os.environ, "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
    if named := environment.get("UV_CONFIG_FILE"):
        environment["UV_CONFIG_FILE"] = str(Path(named).resolve(strict=True))  # uv is run in another folder
    index = None if _default_index_of_uv() else _pip_setting("index-url")
    if index:
        environment["UV_DEFAULT_INDEX"] = index
        if bundle := _pip_setting("cert"):
            environment.setdefault("SSL_CERT_FILE", bundle)
    return environment


def named_default_index() -> str | None:
    """The address that uv's settings give, or else pip's, with its credentials. None if they keep their own default."""
    address = _default_index_of_uv() or _pip_setting("index-url")
    if not address:
        return None
    address = re.sub(r"^[\w.-]+=", "", address)  # uv allows a name in front
    return address if "://" in address else Path(address).resolve().as_uri()


def certificates() -> str | bool:
    """The authorities that pip or uv was told to trust, as the `verify` of a request."""
    return _pip_setting("cert") or os.environ.get("SSL_CERT_FILE") or True


def _default_index_of_uv() -> str | None:
    named = [os.environ.get("UV_DEFAULT_INDEX"), os.environ.get("UV_INDEX_URL")]
    for settings in reversed(_uv_settings().values()):
        named += [index.get("url") for index in settings.get("index", ()) if index.get("default")]
        named.append(settings.get("index-url"))
    return next(filter(None, named), None)


def settings_that_choose() -> list[str]:
    """The user's variables and settings, other than the default index, that can change what uv picks."""
    variables = (*(f"UV_{key.upper().replace('-', '_')}" for key in _CHOOSING), *_FOR_LOCKING)
    keys = (*_CHOOSING, "exclude-newer", "constraint-dependencies", "override-dependencies")
    return [
        *(name for name in variables if os.environ.get(name)),
        *(f"{name} (which is ignored)" for name in _IGNORED if os.environ.get(name)),
        *(f"`{key}` in {path}" for path, settings in _uv_settings().items() for key in keys if key in settings),
    ]


@dataclass(frozen=True)
class UvPip:
    """`uv pip`, in a folder that holds these files."""

    files: Mapping[str, Sequence[str]]
    patience_seconds: int
    index: str | None = None  # a torch index, with its credentials
    env: Mapping[str, str] = field(default_factory=dict)
    log: Path | None = None

    def run(self, *arguments: str | Path, search_index: bool = False) -> process.Finished:
        """Unless it is searched, the torch index only lends its credentials to the files that are named by URL."""
        waits = dict.fromkeys(("UV_HTTP_TIMEOUT", "UV_HTTP_CONNECT_TIMEOUT"), str(self.patience_seconds))
        dropped = (*_IGNORED, *(_FOR_LOCKING if arguments[0] == "install" else ()))
        environment = {name: value for name, value in (waits | uv_environment()).items() if name not in dropped}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, lines in self.files.items():
                (folder / file).write_text("\n".join(lines), encoding="utf-8")
            if self.index and (search_index or self.index != redact(self.index)):
                _add_index(self.index, search_index, folder, environment)
            command = [uv_program(), "pip", *arguments]
            return process.run(command, cwd=folder, env={**environment, **self.env}, log=self.log, check=False)


def _add_index(index: str, searched: bool, folder: Path, environment: dict[str, str]) -> None:
    """Only a settings file can say that 403 means "not here", and that an index gives no upload times."""
    url, explicit = json.dumps(redact(index), ensure_ascii=False), json.dumps(not searched)
    settings = (
        f'name = "torch"\nurl = {url}\nexplicit = {explicit}\nignore-error-codes = [403]\nexclude-newer = false\n'
    )
    (folder / "uv.toml").write_text(f"[[index]]\n{settings}", encoding="utf-8")
    environment.pop("UV_NO_CONFIG", None)
    if named := environment.pop("UV_CONFIG_FILE", None):
        # uv would read that file alone. As the user's own settings, it is read together with ours.
        (folder / "uv").mkdir()
        (folder / "uv" / "uv.toml").symlink_to(named)
        environment["XDG_CONFIG_HOME"] = str(folder)
    parts = urlsplit(index)
    if parts.username:
        environment["UV_INDEX_TORCH_USERNAME"] = unquote(parts.username)
        environment["UV_INDEX_TORCH_PASSWORD"] = unquote(parts.password or "")


def _uv_settings() -> dict[Path, dict[str, Any]]:
    named = os.environ.get("UV_CONFIG_FILE")
    found = {}
    paths = [Path(named)] if named else [folder / "uv.toml" for folder in _settings_folders("uv", "/etc/uv")]
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # uv itself says what is wrong with its file
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            found[path] = settings | settings.get("pip", {})
    return found


def _pip_setting(key: str) -> str | None:
    """pip need not be installed here, so its files are read in pip's own order."""
    if value := os.environ.get(f"PIP_{key.upper().replace('-', '_')}", "").strip():
        return value
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return None
    *system, user = _settings_folders("pip", "/etc")
    personal = [] if Path(named).is_file() else [Path.home() / ".pip", user]
    folders = [*system, *personal, Path(sys.prefix)]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([*(folder / "pip.conf" for folder in folders), named], encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:  # whose text may quote a password
        where = getattr(error, "source", "One of pip's settings files")
        raise UsageError(f"{where} cannot be read as pip's settings.", "`pip config debug` says why.") from None
    values = (
        parser.get(part, name, fallback="") for part in ("install", "global") for name in (key, key.replace("-", "_"))
    )
    return next(filter(None, values), None)


def _settings_folders(program: str, system: str) -> list[Path]:
    """The user's own comes last."""
    shared = site_config_dir(program, multipath=True).split(os.pathsep)
    return [*map(Path, shared), Path(system), user_config_path(program)]
