"""One project's source, as a lock fixes it. This is all that checking out and patching need of a job."""

from dataclasses import dataclass

from apex_wheels.projects import Project
from apex_wheels.records.lock import Source
from apex_wheels.records.recipe import Recipe
from apex_wheels.system.git_cache import GitCache, Repository


@dataclass(frozen=True)
class ProjectSource:
    project: Project
    recipe: Recipe
    source: Source
    cache: GitCache

    @property
    def repository(self) -> Repository:
        """The copy of its origin in the cache."""
        if self.recipe.shallow and self.source.chosen_by != "folder":
            return self.cache.shallow(self.source.repo)
        return self.cache.whole(self.source.repo)
