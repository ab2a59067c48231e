"""What a wheel that is already built must pass today."""

from apex_wheels.plan.config import Config
from apex_wheels.projects import project_named
from apex_wheels.records.manifest import Manifest
from apex_wheels.records.smoke_spec import SmokeSpec


def todays_checks(config: Config, manifest: Manifest) -> SmokeSpec:
    """The checks of the settings, and those that it was built with, since a runner's settings may have fewer."""
    built, recipe = manifest.recipe.smoke, config.projects.get(manifest.project)
    if recipe is None:
        return built
    today = recipe.smoke
    packaged = project_named(manifest.project).recipe_table().get("smoke", {})
    if today == SmokeSpec.model_validate(packaged):
        # The builder's settings overrode these, so only a new check is added.
        return built.changed(checks=today.checks | built.checks)
    return today.changed(
        imports=tuple(dict.fromkeys([*today.imports, *built.imports])),
        checks=built.checks | today.checks,
        test_files=built.test_files | today.test_files,
        test_requires=tuple(dict.fromkeys([*today.test_requires, *built.test_requires])),
    )
