"""The manual names all that exists, and nothing that does not."""

import re
import signal
import subprocess
import sys

import pytest

from apex_wheels.cli.program import namespace
from apex_wheels.plan.config import load_config
from apex_wheels.system import errors
from tests.support.world import REPOSITORY, write_files
from tools import reference

PAGES = [REPOSITORY / "README.md", REPOSITORY / "patches/README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
CODE = "\n".join(re.findall(r"(?s)```.*?```|`.*?`", MANUAL))
SETTINGS_PAGE = (reference.REFERENCE / "settings.md").read_text()
SOURCE = "\n".join(path.read_text() for path in (REPOSITORY / "sessions").rglob("*.py"))
FLAGS = {task.name: {*task.flags, *task.inverse_flags} for task in namespace.to_contexts()}
EXAMPLES = re.findall(r"(?s)```toml\n(?!\[only_for\])(.*?)```", MANUAL)
REGENERATE = "Run `./dev python -m tools.reference`."
# With these, a build talks to its own compiler launcher.
INTERNAL_VARIABLES = {"CC", "COMPILER", "EVENTS", "IDENTITY", "MISS", "NOTE", "PREPROCESSING", "READS", "STEP"}
INTERNAL_VARIABLES |= {"SKIPS"}  # and with this, the smoke test to its pytest plugin
FLAGS_OF_OTHER_PROGRAMS = {"--extra-index-url", "--cpp_ext", "--use_fast_math", "--download-only"}
FLAGS_OF_OTHER_PROGRAMS |= {"--cuda-compile-host-device"}


def first_column(page, heading):
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return " ".join(re.findall(r"^\| (.*?) \|", section, re.M)[1:])


def test_the_tasks_page_is_what_the_code_gives():
    # In a new process, because Invoke forgets the help texts once it has read them.
    program = "from tools.reference import tasks_page; print(tasks_page(), end='')"
    generated = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert (reference.REFERENCE / "tasks.md").read_text() == generated, REGENERATE
    assert "| None |" not in generated, "Each flag needs a help text."


def test_every_setting_has_one_row_with_its_default():
    described = [key for _, key in reference.rows_of(SETTINGS_PAGE) if key]
    assert sorted(described) == sorted(reference.settings()), "Each key needs a row in docs/reference/settings.md."
    assert [reference.settings()[f"slurm.build.{key}"] for key in ("minutes", "cpus")] == ["`240`", ""]
    assert reference.settings_page() == SETTINGS_PAGE, REGENERATE


def test_the_table_of_recipes_is_what_the_code_gives():
    assert reference.recipes_page() == (reference.REFERENCE / "recipes.md").read_text(), REGENERATE


def test_the_variables_are_those_of_the_code():
    listed = set(re.findall(r"`(\w+)`", first_column(SETTINGS_PAGE, "Environment variables")))
    ours = set(re.findall(r"APEX_WHEELS_([A-Z_]+)", SOURCE)) - INTERNAL_VARIABLES
    assert {name.removeprefix("APEX_WHEELS_") for name in listed if name.startswith("APEX_WHEELS_")} == ours
    assert set(re.findall(r"APEX_WHEELS_([A-Z_]+)", MANUAL)) == ours
    assert [name for name in listed if name not in SOURCE] == ["PIP_INDEX_URL"]  # read as PIP_ and a key


def test_the_exit_codes_are_those_of_the_code():
    listed = first_column((reference.REFERENCE / "interface.md").read_text(), "Exit codes")
    failures = {kind.exit_code for kind in errors.ApexWheelsError.__subclasses__()}
    signals = {128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)}
    assert set(map(int, re.findall(r"\d+", listed))) == {0, *failures, *signals}


def test_every_task_with_json_has_its_keys_described():
    listed = re.findall(r"`([\w-]+)", first_column((reference.REFERENCE / "interface.md").read_text(), "JSON output"))
    assert set(listed) == {task for task, flags in FLAGS.items() if "--json" in flags}


def test_every_command_and_flag_in_the_manual_exists():
    commands = re.findall(r"(?:^\$ |^|`|=\S+ )(?:\./dev )?(?:invoke|apex-wheels) ([a-z][\w-]*)([^`#\"\n]*)", CODE, re.M)
    assert len(commands) > 50
    for task, rest in commands:
        assert set(re.findall(r" (--[\w-]+)", rest.split(" -- ")[0])) <= FLAGS[task], f"{task}{rest}"
    alone = set(re.findall(r"`(--[a-z][\w-]*)", MANUAL))
    assert alone - set().union(*FLAGS.values()) - FLAGS_OF_OTHER_PROGRAMS == set()
    assert alone >= FLAGS_OF_OTHER_PROGRAMS


def test_every_setting_in_the_manual_exists():
    keys = reference.settings()
    tables = "|".join({key.partition(".")[0] for key in keys} - {"torch"})
    named = set(re.findall(rf"`((?:{tables})\.[\w.<>-]+)(?<!\.py)(?<!\.toml)[` ]", MANUAL))
    patterns = [re.escape(key).replace(r"\*", "[^.]+") for key in keys]
    assert len(named) > 5
    assert [name for name in named if not any(re.fullmatch(pattern, name) for pattern in patterns)] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.split()[0])
def test_every_example_of_settings_is_accepted(example, tmp_path):
    (tmp_path / "apex-wheels.toml").write_text(example)
    write_files(tmp_path, dict.fromkeys(re.findall(r'test_files\."(.*?)"', example), ""))
    assert load_config(tmp_path) != load_config(tmp_path / "no-settings")
