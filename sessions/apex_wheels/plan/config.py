"""The packaged defaults, with the user's changes laid over them."""

import difflib
import functools
import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError, model_validator

from apex_wheels.plan.credentials import borrow_login, restore_urls, restore_withheld
from apex_wheels.plan.metadata import project_name_of
from apex_wheels.plan.series import branch_series, read_series_file, series_folder, series_names
from apex_wheels.projects import PROJECTS, TORCH_PROJECT, project_named
from apex_wheels.projects.pytorch.triton import TRITON
from apex_wheels.records.channels import Channels
from apex_wheels.records.lock import Lock
from apex_wheels.records.recipe import Recipe
from apex_wheels.records.settings import (
    Branch,
    BranchName,
    Build,
    Cache,
    Compiler,
    Environment,
    Exclusion,
    Family,
    Index,
    Matrix,
    Slurm,
    branch_name,
)
from apex_wheels.records.team_tests import read_team_tests
from apex_wheels.system.errors import UsageError
from apex_wheels.system.git_cache import GitCache
from apex_wheels.system.model import Model, Name, list_mistakes, read_toml
from apex_wheels.system.redaction import hide_secret_variables
from apex_wheels.system.uv import named_default_index
from apex_wheels.system.workspace import typed_path
from apex_wheels.toolchains import toolchain_of

logger = logging.getLogger(__name__)
CONFIG_NAME = "apex-wheels.toml"
_DEFAULTS = Path(__file__).with_name("defaults")
_ARCHIVE = "multi-arch-archive"
STABLE = "stable"
_STABLE = (STABLE, "stable-archive", "stable-per-family")  # all that a branch means by the first

Table = dict[str, Any]
Text = TypeVar("Text", bound=str)


class Config(Model):
    matrix: Matrix
    indexes: dict[str, Index]
    torch: dict[BranchName, Branch]
    exclude: dict[str, Exclusion]
    families: dict[Name, Family]
    environment: Environment
    build: Build = Build()
    compiler: Compiler = Compiler()
    cache: Cache = Cache()
    slurm: Slurm = Slurm()
    projects: dict[Name, Recipe]
    channels: Channels

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        excluded = [name for rule in self.exclude.values() for name in rule.gfx]
        for name in (*self.matrix.families, self.matrix.default_family, *excluded, *self.slurm.smoke):
            self.family_name(name)
        for name in self.matrix.torch:
            known(name, self.torch, "torch branch")
        for branch in self.torch.values():
            for name in branch.index:
                known(name, self.indexes, "index")
        for rule in self.exclude.values():
            for name in rule.project:
                self.project_name(name)
        for name, recipe in self.projects.items():
            if project_named(name).provides_torch != (recipe.distribution.lower() == "torch"):
                raise UsageError(
                    f"Only [projects.{TORCH_PROJECT}] may build torch, and its `distribution` must be torch."
                )
            if name.lower() in (TRITON, "logs", "apex-wheels", "all"):  # a folder, a manifest or a flag has that name
                raise UsageError(f"A project cannot be called {name}.", "Give its table another name.")
        return self

    def family_name(self, text: str) -> str:
        return known(text, self.families, "GPU family")

    def project_name(self, text: str) -> str:
        """A project answers to its own name and to its distribution's: `pytorch` or `torch`."""
        aliases = {recipe.distribution: name for name, recipe in reversed(self.projects.items())}
        aliases |= {name: name for name in self.projects}
        return aliases[known(text, aliases, "project")]

    def indexes_of(self, branch: str) -> list[Index]:
        found = []
        for name in self.torch[branch].index:
            proper = known(name, self.indexes, "index")
            found += self.stable_indexes if proper == STABLE else [self.indexes[proper]]
        return found

    @property
    def stable_indexes(self) -> list[Index]:
        return [self.indexes[name] for name in _STABLE if name in self.indexes]

    def series_in_use(self) -> set[str]:
        """The patch series that some project takes on some branch, or would take with its packaged recipe."""
        found = {series for project in PROJECTS for series in project.recipe_table().get("series", ())}
        for (name, recipe), branch in itertools.product(self.projects.items(), self.torch):
            found.update(series_names(name, recipe, branch))
        for word, branch in itertools.product(self.matrix.projects, self.torch):
            name = project_name_of(word.partition("==")[0].strip())
            found.update((name, branch_series(name, branch)))
        return found

    def families_for(self, chips: Collection[str]) -> list[str]:
        """The families whose wheels hold code for all these chips."""
        return [name for name, family in self.families.items() if chips and set(chips) <= set(family.chips)]

    def covering_family(self, chips: Collection[str]) -> str | None:
        """The family that AMD publishes, or else the first one, that holds all these chips."""
        return min(self.families_for(chips), key=lambda name: not self.families[name].indexed, default=None)

    def with_credentials(self, url: str) -> str:
        """An index's URL from a lock, with the credentials that the settings have for it."""
        return borrow_login(url, (index.url for index in self.indexes.values()))

    def restore_credentials(self, lock: Lock) -> Lock:
        """Give a lock back the logins and withheld values that a record leaves out, where the settings have them."""
        indexes = itertools.product(self.indexes.values(), self.families)
        lock = restore_withheld(lock, self, [index.url.replace("{family}", family) for index, family in indexes])
        parts = {"recipes": lock.recipes, "packages": lock.packages, "build": lock.build}
        return lock.changed(**restore_urls(parts, self))

    def git_cache(self, cache: Path) -> GitCache:
        origins = [origin for recipe in self.projects.values() for origin in recipe.origins]
        origins += filter(None, [named_default_index()])
        return GitCache(cache / "git", self.environment.patience_seconds, lambda url: borrow_login(url, origins))


def known(text: str, names: Iterable[Text], kind: str) -> Text:
    """The proper spelling of a name, whatever its letter case."""
    spellings = {name.lower(): name for name in names}
    wanted = text.strip().lower()
    if wanted in spellings:
        return spellings[wanted]
    close = difflib.get_close_matches(wanted, spellings, n=1)
    guess = f"Did you mean {spellings[close[0]]}? " if close else ""
    raise UsageError(f"Unknown {kind} {text[:80]!r}.", f"{guess}Known: {', '.join(spellings.values())}.")


def load_config(home: Path, flags: Table | None = None) -> Config:
    """Defaults, then the user's files, then the environment, then command-line flags."""
    defaults = _read_defaults()
    paths = settings_files(home)
    user = _read_user_files(paths, defaults)
    _keep_to_mirrors(defaults, user)
    merged = defaults
    for changes in (_limits_of_series(user, home), user, _from_environment(), flags or {}):
        merged = _lay_over(merged, changes)
    for recipe in _recipes_in(merged).values():
        if recipe.get("version") == "":  # TOML has no null, and this is how a recipe is made to follow new releases
            recipe["version"] = None
    files = "".join(f"{path}, " for path in paths)
    origin = f"Wrong settings (from {files}APEX_WHEELS_* or a flag)" if paths else "Wrong settings"
    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise UsageError(f"{origin}:\n{list_mistakes(error)}", "docs/reference/settings.md lists every key.") from None
    except UsageError as error:
        raise UsageError(f"{origin}: {error.cause}", error.hint) from None
    for project in config.projects.values():
        for variables in (project.env, project.smoke.test_env, project.smoke.deep_env):
            hide_secret_variables(variables)
    return config


def _read_defaults() -> Table:
    defaults: Table = {}
    for path in (*sorted(_DEFAULTS.glob("*.toml")), *(project.recipe_file for project in PROJECTS)):
        defaults = _merge(defaults, read_toml(path))
    _add_single_target_families(defaults["families"])
    return defaults


def _read_user_files(paths: list[Path], defaults: Table) -> Table:
    user: Table = {}
    for path in paths:
        table = _respell(read_toml(path), _merge(defaults, user), path)
        _anchor_paths(table, path.parent)
        read_team_tests(table, path.parent)
        if replaced := _differing_keys(user, table):
            _warn_once(f"{path}, which APEX_WHEELS_CONFIG names, overrides {paths[0]} in: {', '.join(replaced)}")
        user = _lay_over(user, table)
    return user


def settings_files(home: Path) -> list[Path]:
    """The folder's own file, and then the one that APEX_WHEELS_CONFIG names, which has the last word."""
    own = home / CONFIG_NAME
    paths = [own] if own.exists() or own.is_symlink() else []
    if text := os.environ.get("APEX_WHEELS_CONFIG", "").strip():
        named = typed_path(text, home)
        return [*(path for path in paths if path.resolve() != named.resolve()), named]
    return paths


@functools.cache
def _warn_once(message: str) -> None:
    """A command loads the settings several times."""
    logger.warning("%s", message)


def _differing_keys(base: Table, changes: Table) -> list[str]:
    found = []
    for key in (key for key in changes if key in base):
        if isinstance(base[key], dict) and isinstance(changes[key], dict):
            found += [f"{key}.{inner}" for inner in _differing_keys(base[key], changes[key])]
        elif base[key] != changes[key]:
            found.append(key)
    return found


def _recipes_in(settings: Table) -> dict[str, Table]:
    """The settings have not been validated yet, so anything may stand in place of a table."""
    projects = settings.get("projects")
    tables = projects.items() if isinstance(projects, dict) else ()
    return {name: recipe for name, recipe in tables if isinstance(recipe, dict)}


def _lay_over(base: Table, changes: Table) -> Table:
    """A version belongs to its origin and a hash to both, so neither outlives a change of what it belongs to."""
    merged, before = _merge(base, changes), _recipes_in(base)
    for name, recipe in _recipes_in(changes).items():
        changed = _differing_keys({"origin": "", "version": ""} | before.get(name, {}), recipe)
        if "origin" in changed and "version" not in recipe:
            merged["projects"][name].pop("version", None)
        if ("origin" in changed or "version" in changed) and "sha256" not in recipe:
            merged["projects"][name].pop("sha256", None)
    return merged


def anchored(origin: str, folder: Path) -> str:
    """A URL as it is; a path made absolute, since git is run from other folders."""
    origin = origin.strip()
    return origin if not origin or re.match(r"[^/]*:", origin) else str(typed_path(origin, folder).resolve())


def _anchor_paths(user: Table, folder: Path) -> None:
    for recipe in _recipes_in(user).values():
        for key, value in recipe.items():
            if key.endswith("origin") and isinstance(value, str):
                recipe[key] = anchored(value, folder)
    matrix = user.get("matrix")
    if isinstance(matrix, dict) and isinstance(matrix.get("projects"), list):
        words = matrix["projects"]
        matrix["projects"] = [anchored(str(word), folder) if re.search("[/#]", str(word)) else word for word in words]


def _limits_of_series(user: Table, home: Path) -> Table:
    """A series may declare the faults of the source that it is for."""
    found: Table = {}
    for name, recipe in _recipes_in(user).items():
        names = recipe.get("series")
        if not isinstance(names, list):
            continue
        for series in names:
            if folder := series_folder(home, str(series).strip()):
                smoke = {"limits": read_series_file(folder).limits}
                found = _merge(found, {"projects": {name: {"smoke": smoke}}})
    return found


def _keep_to_mirrors(defaults: Table, user: Table) -> None:
    """Settings that replace one of AMD's indexes with a mirror must not reach for AMD's fallbacks unasked."""
    packaged = defaults["indexes"]
    own = user["indexes"] if isinstance(user.get("indexes"), dict) else {}
    urls = {name: index.get("url") for name, index in own.items() if name in packaged and isinstance(index, dict)}
    mirrored = {name for name, url in urls.items() if url not in (None, packaged[name]["url"])}
    if not mirrored:
        return
    fallbacks = _STABLE if mirrored <= set(_STABLE) else (_ARCHIVE, *_STABLE)
    asked_for = set(re.findall(r"[\w-]+", str(user.get("torch")).lower()))
    if STABLE in asked_for and STABLE not in mirrored:
        asked_for.update(_STABLE)
    for name in set(fallbacks) - set(own):
        for branch in defaults["torch"].values():
            branch["index"] = [each for each in branch["index"] if each != name]
        if name not in asked_for:
            del packaged[name]


def _merge(base: Table, changes: Table) -> Table:
    """Tables merge key by key; anything else replaces."""
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _respell(user: Table, defaults: Table, path: Path) -> Table:
    """Spell the user's table names as the defaults do, so `[families.GFX90A]` changes a family and adds none."""
    for section in ("torch", "families", "projects", "indexes", "channels"):
        if not isinstance(user.get(section), dict) or not isinstance(defaults[section], dict):
            continue
        spellings = {name.lower(): name for name in defaults[section]}
        if section == "projects":  # [projects.torch] means [projects.pytorch]
            recipes = _recipes_in(defaults).items()
            spellings = {str(recipe.get("distribution", name)).lower(): name for name, recipe in recipes} | spellings
        respelled: Table = {}
        for name, table in user[section].items():
            if section == "torch" and re.search(r"\d\.\d", name):
                try:
                    name = branch_name(name)
                except ValueError as error:
                    raise UsageError(f"{path}: {error}.") from None
            proper = spellings.setdefault(name.strip().lower(), name.strip())
            if proper in respelled:
                raise UsageError(f"{path} names {section}.{proper} twice.", "Merge the two tables.")
            respelled[proper] = table
        user[section] = respelled
    return user


def _add_single_target_families(families: Table) -> None:
    for family in list(families.values()):
        for target in family["targets"]:
            if toolchain_of(target).is_default:
                families.setdefault(target, {"targets": [target]})


def _from_environment() -> Table:
    variables = {
        "APEX_WHEELS_INSTALLED": ("environment", "installed"),
        "APEX_WHEELS_OPS": ("build", "ops"),
        "APEX_WHEELS_JOBS": ("compiler", "jobs"),
    }
    found: Table = {}
    for variable, (section, key) in variables.items():
        if value := os.environ.get(variable, "").strip():
            found.setdefault(section, {})[key] = value
    return found
