"""The packaged recipes are data that the tool can use, and `invoke recipes` says how far each has been run."""

import json

import pytest

from apex_wheels.plan.config import load_config
from apex_wheels.projects import PROJECTS
from apex_wheels.projects.catalogue import catalogue
from tests.support.world import REPOSITORY

BY_NAME = {
    "causal-conv1d",
    "mamba-ssm",
    "deepspeed",
    "torch-scatter",
    "torch-sparse",
    "torchsort",
    "flash-attn",
    "mmcv",
}


def test_recipes_lists_every_packaged_recipe(call):
    listed = {each["name"]: each for each in call.json("recipes")}
    assert set(listed) == BY_NAME | {"apex", "torch", "torchvision", "torchaudio"}
    assert all(set(each) == {"name", "version", "built_for", "tested_on"} for each in listed.values())
    assert (listed["mamba-ssm"]["version"], listed["torch"]["built_for"]) == ("2.3.2.post1", [])
    assert "torch-scatter" in call("recipes")


@pytest.mark.parametrize("name", sorted(BY_NAME))
def test_a_recipe_of_the_catalogue_has_a_hash_and_can_be_released(name, tmp_path):
    config = load_config(tmp_path)
    recipe = config.projects[config.project_name(name)]
    assert recipe.version and recipe.sha256 and recipe.has_checks
    assert set(recipe.needs) <= set(config.projects)


def test_what_has_been_run_is_said_only_of_recipes_that_exist():
    runs = json.loads((REPOSITORY / "sessions/apex_wheels/projects/runs.json").read_text())
    assert set(runs) <= {project.name for project in PROJECTS}
    assert [each.name for each in catalogue() if each.tested_on and not each.built_for] == []
