"""`--project`: the names of recipes and of releases, and the addresses of other sources."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from packaging.version import InvalidVersion, Version

from apex_wheels.plan.config import Config, Table, anchored
from apex_wheels.plan.folder import enclosing_checkout, read_file
from apex_wheels.plan.metadata import ReadFile, project_name_of, work_out_recipe
from apex_wheels.plan.releases import UnknownProject, released_source
from apex_wheels.plan.remote import Remote
from apex_wheels.plan.sdist import is_sdist, sdist_source
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.errors import ApexWheelsError, UsageError
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.memo import Memo
from apex_wheels.system.workspace import Workspace, typed_path

# As pip takes it: git+https://host/project.git@v1.0
_WITH_REF = re.compile(r"(\w+://[^/]*/[^@]*|[^/:]+:(?!//)[^@]*)@(.+)")
_TYPING_ERROR = 0.85  # difflib's likeness of apx and apex


@dataclass(frozen=True)
class NamedProjects:
    names: tuple[str, ...]  # in the order given
    recipes: Table  # what the words say of each recipe, to be laid over the settings
    by_address: tuple[str, ...]  # those whose source was given by hand
    errors: dict[str, ApexWheelsError]  # in a list from the settings, one that cannot be found stops no other


def find_projects(
    text: str | Sequence[str],
    config: Config,
    workspace: Workspace,
    *,
    others: Collection[str] = (),
    ref: str = "",
    from_index: bool = False,
    more: Sequence[str] = (),
) -> NamedProjects:
    """`others` are names that need no recipe here, such as those of results. `ref` is for the first project.

    With `from_index`, any other name is looked for on the default index. `more` are further words.
    """
    found: dict[str, Table] = {}
    by_address = []
    errors = {}
    means_all = isinstance(text, str) and text.strip().lower() == "all"
    for word in (*_words(config.matrix.projects if means_all else text, workspace.home), *more):
        is_address = not _known(word, config, others) and _is_address(word, workspace.home)
        try:
            if is_address:
                name, recipe = _project_at(word, "" if found else ref, config, workspace)
            else:
                name, recipe = _project_named(word, config, workspace, others, from_index)
        except ApexWheelsError as error:
            name = _likely_name(word)
            if isinstance(text, str) or len(text) == 1 or not name:
                raise
            name = _known(name, config) or name
            recipe = {} if name in config.projects else {"distribution": name}
            errors[name] = error
        if is_address:
            by_address.append(name)
        if recipe and found.get(name) not in (None, {}, recipe):
            raise UsageError(f"--project names two sources of {name}.", "Build one at a time.")
        found[name] = recipe or found.get(name, {})
    recipes = {name: recipe for name, recipe in found.items() if recipe}
    return NamedProjects(tuple(found), recipes, tuple(by_address), errors)


def name_at(word: str, config: Config, workspace: Workspace) -> str:
    """The name of the project at an address, which is read unless the run has it. Any other word stays as it is."""
    if _known(word, config) or not _is_address(word, workspace.home):
        return word
    likely = _likely_name(word)
    recipe = config.projects.get(likely)
    if recipe and recipe.origin and recipe.origin in word:
        return likely
    try:
        return _project_at(word, "", config, workspace)[0]
    except ApexWheelsError:
        return likely


def _likely_name(word: str) -> str:
    """The name to report a project under when its files cannot be read."""
    last_part = re.split(r"[/:]", word.partition("#")[0].rstrip("/"))[-1]
    name = re.match(r"[A-Za-z0-9]+([-_][A-Za-z]\w*)*", last_part, re.ASCII)
    return project_name_of(name[0]) if name else ""


def _words(text: str | Sequence[str], home: Path) -> list[str]:
    if not isinstance(text, str):
        return [word.strip() for word in text]
    if "," in text and typed_path(text.strip(), home).exists():
        return [text.strip()]
    return [word.strip() for word in text.split(",") if word.strip()] or [""]


def _is_address(word: str, home: Path) -> bool:
    return bool(word) and bool(re.search(r"[/:#]", word) or is_sdist(word) or typed_path(word, home).exists())


def _project_named(
    word: str, config: Config, workspace: Workspace, others: Collection[str], from_index: bool
) -> tuple[str, Table]:
    typed, version = _name_and_version(word)
    if name := _known(typed, config, others):
        return name, _at_version(name, config.projects.get(name), version)
    try:
        return config.project_name(typed), {}
    except UsageError as error:
        unknown = UsageError(error.cause, f"{error.hint} Any other is given by its folder, sdist or git URL.")
    if not (from_index and typed):
        raise unknown
    # The default index may well have a stranger's package under a misspelling, and its setup.py would be run.
    if not version and difflib.get_close_matches(project_name_of(typed), config.projects, cutoff=_TYPING_ERROR):
        raise UsageError(unknown.cause, f"{unknown.hint} If you do mean the default index's, say {typed}==VERSION.")
    cache = config.git_cache(workspace.cache)
    try:
        sdist = released_source(config, cache, typed, version, None)
    except UnknownProject as error:
        raise UsageError(f"{unknown.cause} {error.cause}", unknown.hint) from None
    recipe = work_out_recipe(_files_of(sdist, cache), sdist.repo)
    if project_name_of(recipe["distribution"]) != project_name_of(typed):
        raise UsageError(f"{sdist.repo} holds the project {recipe['distribution']}, not {typed}.")
    return project_name_of(typed), recipe | {"version": sdist.version, "sha256": sdist.sha256}


def _name_and_version(word: str) -> tuple[str, str | None]:
    name, equals, version = (part.strip() for part in word.partition("=="))
    if not re.fullmatch(r"[\w.+-]*", name, re.ASCII):
        raise UsageError(f"--project {word[:80]!r} is not a name, NAME==VERSION, a folder, an sdist or a git URL.")
    try:
        return name, str(Version(version)) if equals else None
    except InvalidVersion:
        raise UsageError(f"--project {word[:80]!r}: after == comes one exact version, such as 1.2.3.") from None


def _at_version(name: str, recipe: Recipe | None, version: str | None) -> Table:
    """A recipe that has an origin keeps to it, since the default index may have a stranger's package of that name."""
    if version and recipe and recipe.origin and (recipe.pin == "folder" or recipe.sha256 or is_sdist(recipe.origin)):
        raise UsageError(f"{name} comes from {recipe.origin}, which has one version.", f"Leave out =={version}.")
    return {"version": version} if version else {}


def _known(word: str, config: Config, others: Collection[str] = ()) -> str | None:
    """The project that a word names, by its own name or its distribution's, however it is spelled."""
    spellings = {project_name_of(name): name for name in others}
    spellings |= {project_name_of(recipe.distribution): name for name, recipe in reversed(config.projects.items())}
    spellings |= {project_name_of(name): name for name in config.projects}
    return word if word in config.projects else spellings.get(project_name_of(word))


def _project_at(word: str, ref: str, config: Config, workspace: Workspace) -> tuple[str, Table]:
    """A project that has a recipe keeps it, and only its source changes."""
    address, options = _split_fragment(word, workspace.home)
    path = typed_path(address, workspace.home).resolve()
    subdirectory = options.get("subdirectory") or None
    if path.is_dir() and not subdirectory:
        root = _root_around(path, config)
        if root != path:
            address, subdirectory = str(root), str(path.relative_to(root))
    source, read = _open(address, ref, options.get("sha256"), workspace.home, config.git_cache(workspace.cache))
    recipe = work_out_recipe(read, source["origin"], subdirectory)
    source["subdirectory"] = subdirectory
    if name := _known(recipe["distribution"], config):
        unset = dict.fromkeys(("version", "sha256", "nightly_origin", "cuda_origin"))
        return name, {"pin": "ref"} | unset | source
    submodules = "sha256" not in source and read(".gitmodules") is not None
    return project_name_of(recipe["distribution"]), recipe | source | {"submodules": submodules}


def _split_fragment(word: str, home: Path) -> tuple[str, dict[str, str]]:
    """As pip takes it: #subdirectory=bindings/torch&sha256=..."""
    address, _, fragment = word.rpartition("#")
    if not address or typed_path(word, home).exists():
        return word, {}
    pairs = (part.partition("=") for part in fragment.split("&"))
    options = {key: unquote(value) for key, _, value in pairs}
    if unknown := sorted(options.keys() - {"subdirectory", "sha256", "egg"}):
        raise UsageError(f"--project {address}: #{unknown[0]} is not known.", "After # come subdirectory= and sha256=.")
    below = PurePosixPath(options.get("subdirectory", ""))
    if below.is_absolute() or ".." in below.parts:
        raise UsageError(f"--project {address}: the subdirectory {below} is not a path inside the source.")
    return address, options | {"subdirectory": "/".join(below.parts)}


def _root_around(folder: Path, config: Config) -> Path:
    """A project in a subfolder of a checkout may use any file of it. A recipe says itself where its tree begins."""
    root = enclosing_checkout(folder)
    if root == folder:
        return folder
    recipe = work_out_recipe(lambda file: read_file(folder / file), str(folder))
    name = _known(recipe["distribution"], config)
    return root if not name or config.projects[name].subdirectory == str(folder.relative_to(root)) else folder


def _open(word: str, ref: str, sha256: str | None, home: Path, cache: GitCache) -> tuple[Table, ReadFile]:
    """The keys of a recipe that name this source, and its files."""
    path = typed_path(word, home).resolve()
    address = str(path) if path.exists() else anchored(word.removeprefix("git+"), home)
    if is_sdist(address) and not path.is_dir():
        sdist = sdist_source(address, sha256.lower() if sha256 else None, cache)
        return {"origin": address, "sha256": sdist.sha256}, _files_of(sdist, cache)
    if path.is_file() or sha256:
        raise UsageError(f"{address} is not an sdist, such as a .tar.gz file.", "Give that, or the project's folder.")
    is_bare_repository = (path / "HEAD").is_file() and (path / "objects").is_dir()
    if path.is_dir() and not (is_bare_repository or ref):
        return {"origin": str(path), "pin": "folder"}, lambda name: read_file(path / name)
    if address.startswith("/") and not path.exists():
        raise UsageError(f"--project {word}: there is no such folder or file.")
    if with_ref := _WITH_REF.fullmatch(address):
        address = with_ref[1]
        ref = ref or with_ref[2]
    remote = Remote(address, cache, Memo())
    ref = ref or remote.default_branch()
    tip = remote.find(ref)
    if tip is None:
        raise UsageError(f"{address} has no branch or tag {ref!r}.")
    return {"origin": address, "ref": ref}, _files_of(tip, cache)


def _files_of(source: Source, cache: GitCache) -> ReadFile:
    repository, memo = cache.whole(source.repo), Memo()
    return lambda name: memo(name, lambda: repository.read(str(source.commit), name, f"commit {source.commit}"))
