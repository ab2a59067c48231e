"""Runs the pipelines' own commands, job by job, each in a new folder that gets only the declared artifacts.

Stood in for: the services' actions and tasks (checkout, artifacts, caches, credentials, attestation), their issue
trackers, and .ci/prepare-runner.
Any action, task or expression that is not known here is an error.
"""

import base64
import fnmatch
import hashlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.s3 import Sts
from tests.support.tracker import Tracker
from tests.support.world import REPOSITORY

EXPRESSION = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")
# For Azure's scripts: the last line says which key a command gets.
LAST_KEY = "trap 'printenv AWS_ACCESS_KEY_ID' EXIT\n"
WORKSPACE = "/workspace"  # until a job has its folder
ROLES = {f"AWS_ROLE_{name.upper()}": f"arn:aws:iam::111111111111:role/{name}" for name in ("dev", "nightly")}


def load(name):
    return yaml.safe_load((REPOSITORY / name).read_text())


def write_bundle(path, wheels):
    """Has the shape of what actions/attest writes, and no signature."""
    subjects = [
        {"name": one.name, "digest": {"sha256": hashlib.sha256(one.read_bytes()).hexdigest()}} for one in wheels
    ]
    statement = {"_type": "https://in-toto.io/Statement/v1", "subject": subjects}
    envelope = {"payload": base64.b64encode(json.dumps(statement).encode()).decode(), "signatures": []}
    path.write_text(json.dumps({"dsseEnvelope": envelope}) + "\n")
    return path


@dataclass
class Machine:
    """One job's folder and environment."""

    folder: Path
    env: dict
    failed: bool = False
    log: str = ""
    outputs: dict = field(default_factory=dict)
    afterwards: list = field(default_factory=list)  # done only if the job passes

    def bash(self, script, env, *options):
        env = {key: str(value) for key, value in {**os.environ, **self.env, **env}.items()}
        done = subprocess.run(
            ["bash", *options, "-c", script], cwd=self.folder, env=env, capture_output=True, text=True
        )
        self.log += f"$ {script}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr or "backend failed" in done.stderr, self.log
        return done


class Service:
    def __init__(self, world, runners):
        """`runners` maps a label to its GPU. A job for any other label is never picked up."""
        self.world, self.runners = world, runners
        self.caches = {}
        self.settings = {}  # the variables that the pipeline's owner has set at the service
        self.tracker = Tracker()
        self.number = 0

    def __enter__(self):
        self.tracker.__enter__()
        return self

    def __exit__(self, *_):
        self.tracker.__exit__()

    def begin(self):
        self.number += 1
        self.artifacts, self.machines, self.roles, self.summary = {}, {}, [], ""

    def machine(self, name, env, runner=None):
        folder = self.new_folder()
        env = self.world.env | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"} | env
        # The tool comes from the job's own checkout.
        env["PYTHONPATH"] = env["PYTHONPATH"].replace(str(REPOSITORY), str(folder))
        env["UV_CACHE_DIR"] = env["UV_CACHE_DIR"].replace(WORKSPACE, str(folder))
        self.machines[name] = Machine(folder, env | {"STAND_IN_GPU": self.runners.get(runner, "")})
        return self.machines[name]

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.world.root))

    def check_out(self, machine):
        for name in ("sessions", "patches", ".ci", ".github", ".azure"):
            shutil.copytree(REPOSITORY / name, machine.folder / name)
        shutil.copy(REPOSITORY / "tasks.py", machine.folder)
        shutil.copy(self.world.home / "apex-wheels.toml", machine.folder / "nightly.toml")

    def pack(self, machine, patterns, root=None):
        """A copy of the files that match, relative to the folder that the patterns share."""
        found, roots = set(), []
        for pattern in patterns:
            matches = [*machine.folder.glob(pattern.lstrip("!").removesuffix("/**"))]
            files = {file for match in matches for file in (match, *match.rglob("*")) if file.is_file()}
            found = found - files if pattern.startswith("!") else found | files
            start = machine.folder / pattern.partition("*")[0]
            roots += [] if pattern.startswith("!") else [start if start.is_dir() else start.parent]
        packed = self.new_folder()
        for file in found:
            copy = packed / file.relative_to(root or os.path.commonpath(roots))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        return packed if found else None

    def unpack(self, name, folder):
        if name in self.artifacts:
            shutil.copytree(self.artifacts[name], folder, dirs_exist_ok=True)
        return name in self.artifacts

    def save(self, machine, key, path):
        if packed := self.pack(machine, [path], machine.folder):
            self.caches.setdefault(key, packed)

    def restore(self, machine, prefix):
        if keys := [key for key in self.caches if key.startswith(prefix)]:
            shutil.copytree(self.caches[keys[-1]], machine.folder, dirs_exist_ok=True)

    def finish(self, machine):
        for step in [] if machine.failed else machine.afterwards:
            step()

    @property
    def failed(self):
        return sorted(name.split()[0] for name, machine in self.machines.items() if machine.failed)

    @property
    def log(self):
        return "\n".join(f"== {name}\n{machine.log}" for name, machine in self.machines.items())


class GitHub(Service):
    def run(self, scheduled, last_job=None, **given):
        self.begin()
        workflow = load(".github/workflows/nightly.yml")
        declared = workflow[True]["workflow_dispatch"]["inputs"]  # YAML reads `on` as true
        event = "schedule" if scheduled else "workflow_dispatch"
        context = {
            "inputs": {} if scheduled else {name: each["default"] for name, each in declared.items()} | given,
            "github": {"event_name": event, "run_id": self.number, "run_attempt": 1}
            | {"workspace": WORKSPACE, "token": Tracker.TOKEN},
            "vars": ROLES | {"NIGHT_OWNER": "team/release"} | self.settings,
            "secrets": {},
            "needs": {},
        }
        context["env"] = self.fill(workflow["env"], context)
        identity = {"GITHUB_ACTIONS": "true", "GITHUB_REPOSITORY": "team/wheels", "GITHUB_REF": "refs/heads/main"}
        identity |= self.tracker.github
        done = {}
        for name, job in workflow["jobs"].items():
            needs = job.get("needs", [])
            context["needs"] = {need: done[need] for need in ([needs] if isinstance(needs, str) else needs)}
            healthy = all(need["result"] == "success" for need in context["needs"].values())
            done[name] = {"result": "skipped", "outputs": {}}
            if self.wanted(job, context, healthy):
                assert "strategy" not in job or job["strategy"]["fail-fast"] is False
                rows = self.fill(job["strategy"]["matrix"]["include"], context) if "strategy" in job else [{}]
                assert rows, "GitHub refuses an empty matrix"
                env = identity | {"GITHUB_EVENT_NAME": event} | context["env"]
                context["strategy"] = {"job-total": len(rows)}
                ends = [self.job(name, job, context | {"matrix": row}, env) for row in rows]
                good = all(end and not end.failed for end in ends)
                done[name] = {"result": "success" if good else "failure", "outputs": ends[0].outputs if ends[0] else {}}
            if name == last_job:
                break
        return self

    def job(self, name, job, context, env):
        runner = self.fill(job["runs-on"], context)
        if not runner.startswith("ubuntu-") and runner not in self.runners:
            return None
        machine = self.machine(
            self.fill(job.get("name", name), context), env | self.fill(job.get("env", {}), context), runner
        )
        context["steps"], summary = {}, self.new_folder() / "summary"
        summary.touch()
        for step in job["steps"]:
            if not self.wanted(step, context, not machine.failed):
                continue
            if "run" in step:
                assert not EXPRESSION.search(step["run"]), "users' text must reach a script through its environment"
                outputs = self.new_folder() / "outputs"
                outputs.touch()
                files = {"GITHUB_OUTPUT": outputs, "GITHUB_STEP_SUMMARY": summary}
                ok = not machine.bash(
                    step["run"], files | self.fill(step.get("env", {}), context), "-eo", "pipefail"
                ).returncode
                lines = outputs.read_text().splitlines()
                context["steps"][step.get("id")] = {"outputs": dict(line.split("=", 1) for line in lines)}
            elif step["uses"].startswith("actions/attest@"):
                assert job["permissions"]["id-token"] == job["permissions"]["attestations"] == "write"
                wheels = [*machine.folder.glob(step["with"]["subject-path"])]
                outputs = {"bundle-path": str(write_bundle(self.new_folder() / "a b.json", wheels))} if wheels else {}
                ok = bool(wheels)
                context["steps"][step["id"]] = {"outputs": outputs, "outcome": "success" if ok else "failure"}
            else:
                ok = self.action(machine, job, step["uses"].partition("@")[0], self.fill(step.get("with", {}), context))
            machine.failed |= ok is False and not step.get("continue-on-error")
        machine.outputs = self.fill(job.get("outputs", {}), context)
        self.summary += summary.read_text()
        return machine

    def action(self, machine, job, name, given):
        match name:
            case "actions/checkout":
                self.check_out(machine)
            case "./.github/actions/setup":
                assert set(given) <= set(load(f"{name}/action.yml")["inputs"])
            case "actions/upload-artifact":
                assert ".work" not in given["path"] or given["include-hidden-files"]
                if packed := self.pack(machine, given["path"].split()):
                    self.artifacts[given["name"]] = packed
            case "actions/download-artifact" if "name" in given:
                return self.unpack(given["name"], machine.folder / given.get("path", ""))
            case "actions/download-artifact" if given["merge-multiple"]:
                for artifact in fnmatch.filter(self.artifacts, given["pattern"]):
                    self.unpack(artifact, machine.folder / given["path"])
            case "actions/cache/restore":
                self.restore(machine, given["restore-keys"])
            case "actions/cache/save":
                self.save(machine, given["key"], given["path"])
            case "aws-actions/configure-aws-credentials":
                assert job["permissions"]["id-token"] == "write"
                self.roles.append(given["role-to-assume"].partition("/")[2])
            case _:
                raise AssertionError(f"unknown action {name}")
        return True

    def wanted(self, part, context, healthy):
        condition = EXPRESSION.sub(r"\1", part.get("if", "'yes'"))
        return (healthy or re.search(r"always\(|cancelled\(", condition)) and self.evaluate(condition, context)

    def fill(self, value, context):
        if isinstance(value, dict):
            return {key: self.fill(each, context) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        if value.count("${{") == 1 and (whole := EXPRESSION.fullmatch(value)):
            return self.evaluate(whole[1], context)
        return EXPRESSION.sub(lambda match: str(self.evaluate(match[1], context)), value)

    def evaluate(self, expression, context):
        def look_up(match):
            value = context[match[1]]
            for key in match[2].split(".")[1:]:
                value = value.get(key, "") if value else ""
            return repr(value)

        python = re.sub(r"!(?!=)", " not ", expression.replace("&&", " and ").replace("||", " or "))
        python = re.sub(r"\b([a-z]+)((?:\.[\w-]+)+)", lambda m: m[0] if m[1] not in context else look_up(m), python)
        return eval(python.strip(), {"always": lambda: True, "cancelled": lambda: False, "fromJSON": json.loads})


class Azure(Service):
    def run(self, scheduled, last_job=None, **given):
        self.begin()
        pipeline = load("azure-pipelines.yml")
        parameters = {each["name"]: each["default"] for each in pipeline["parameters"]} | given
        self.variables = {
            "TF_BUILD": "True",
            "Build.Reason": "Schedule" if scheduled else "Manual",
            "Build.BuildId": str(self.number),
            "Build.Repository.Name": "team/wheels",
            "Build.SourceBranch": "refs/heads/main",
            "System.JobAttempt": "1",
            "System.AccessToken": Tracker.TOKEN,
            "NIGHT_OWNER": "team/release",
            **ROLES,
            **self.settings,
            **self.tracker.azure,
        }
        self.results, self.outputs = {}, {}
        for key, value in self.expand(pipeline["variables"], parameters).items():
            if not (condition := EXPRESSION.fullmatch(key)):
                self.variables[key] = value
            elif self.evaluate(condition[1].removeprefix("if ")):
                self.variables |= value
        for stage in self.expand(pipeline["stages"], parameters):
            needs = stage.get("dependsOn", [])
            self.needs = [needs] if isinstance(needs, str) else needs
            self.results[stage["stage"]] = None  # skipped
            if self.evaluate(stage["condition"]) if "condition" in stage else all(map(self.results.get, self.needs)):
                (job,) = stage["jobs"]
                rows = json.loads(self.evaluate(job["strategy"]["matrix"][2:-1])) if "strategy" in job else {"": {}}
                assert rows and all(re.fullmatch(r"([A-Za-z]\w{0,99})?", name) for name in rows)
                ends = [self.job(stage["stage"], job, name, row) for name, row in rows.items()]
                self.results[stage["stage"]] = all(end and not end.failed for end in ends)
            if stage["stage"] == last_job:
                break
        return self

    def job(self, stage, job, name, row):
        runner = self.macros(job["pool"]["name"], row) if "pool" in job else None
        if runner and runner not in self.runners:
            return None
        machine = self.machine(f"{stage.replace('staging', 'stage')} {name}".strip(), {}, runner)
        places = {"Build.SourcesDirectory": str(machine.folder), "Agent.TempDirectory": str(self.new_folder())}
        own = {key: self.evaluate(value[2:-1]) for key, value in job.get("variables", {}).items()}
        variables = self.macros(self.variables, places) | row | places | own
        machine.env |= {key.upper().replace(".", "_"): value for key, value in variables.items()}
        for step in self.macros(job["steps"], variables):
            assert step.get("condition") in (None, "always()")
            if machine.failed and "condition" not in step:
                continue
            if "checkout" in step:
                self.check_out(machine)
            elif "task" in step:
                machine.failed |= not self.task(machine, step["task"], step["inputs"])
            elif not step["bash"].startswith(".ci/prepare-runner"):
                done = machine.bash(step["bash"], step.get("env", {}))
                machine.failed |= done.returncode != 0
                for key, value in re.findall(
                    r"(?m)^##vso\[task.setvariable variable=(\w+);isOutput=true\](.*)", done.stdout
                ):
                    self.outputs[f"{stage}.{job['job']}.{step['name']}.{key}"] = value
                for path in re.findall(r"(?m)^##vso\[task.uploadsummary\](.*)", done.stdout):
                    self.summary += Path(path).read_text()
        self.finish(machine)
        return machine

    def task(self, machine, name, given):
        match name:
            case "UsePythonVersion@0":
                pass
            case "PublishPipelineArtifact@1":
                assert given["artifact"] not in self.artifacts, "Azure refuses a second artifact of one name"
                if not (packed := self.pack(machine, [given["targetPath"]])):
                    return False
                self.artifacts[given["artifact"]] = packed
            case "DownloadPipelineArtifact@2" if "artifactName" in given:
                return self.unpack(given["artifactName"], given["targetPath"])
            case "DownloadPipelineArtifact@2":
                for artifact in fnmatch.filter(self.artifacts, given["itemPattern"].removesuffix("/**")):
                    self.unpack(artifact, Path(given["targetPath"], artifact))
            case "Cache@2":
                self.restore(machine, given["restoreKeys"])
                machine.afterwards.append(lambda: self.save(machine, given["key"], given["path"]))
            case "AzureCLI@2":
                assert given["addSpnToEnvironment"]
                with Sts(lambda request: request["RoleArn"].partition("/")[2]) as sts:  # the role's name is its key
                    env = {"idToken": "dummy", "AWS_ENDPOINT_URL_STS": sts.endpoint}
                    done = machine.bash(LAST_KEY + given["inlineScript"], env)
                role = done.stdout.splitlines()[-1]
                assert given["azureSubscription"] == f"apex-wheels-{role}"
                self.roles.append(role)
                return done.returncode == 0
            case "PublishTestResults@2":
                self.artifacts["junit"] = self.pack(machine, given["testResultsFiles"].split())
            case _:
                raise AssertionError(f"unknown task {name}")
        return True

    def expand(self, value, parameters):
        """What happens before a run: templates are included, and `${{ }}` is filled in."""
        if isinstance(value, dict):
            return {key: self.expand(each, parameters) for key, each in value.items()}
        if isinstance(value, list):
            return [step for each in value for step in self.include(self.expand(each, parameters))]
        scopes = {"parameters": parameters, "variables": self.variables}
        fill = lambda match: str(scopes[match[1].partition(".")[0]][match[1].partition(".")[2]])  # noqa: E731
        return EXPRESSION.sub(fill, value) if isinstance(value, str) else value

    def include(self, step):
        if not isinstance(step, dict) or "template" not in step:
            return [step]
        template = load(step["template"])
        defaults = {each["name"]: each["default"] for each in template["parameters"] if "default" in each}
        return self.expand(template["steps"], defaults | step.get("parameters", {}))

    def macros(self, value, variables):
        """Azure leaves the macro of an unset variable as it is."""
        text = re.sub(r"\$\(([\w.]+)\)", lambda match: variables.get(match[1], match[0]), json.dumps(value))
        return json.loads(text)

    def evaluate(self, expression):
        def output(match):
            assert match[1] in self.needs, "a stage sees the outputs of those it depends on, and no others"
            return repr(self.outputs.get(".".join(filter(None, match.groups())), ""))

        if result := re.fullmatch(r" stageDependencies\.(\w+)\.\1\.result ", expression):
            assert result[1] in self.needs
            return {True: "Succeeded", False: "Failed", None: "Skipped"}[self.results[result[1]]]
        python = re.sub(r"\b(and|not)\(", r"\1_(", expression)
        python = re.sub(r"(?:stageD|d)ependencies\.(\w+)\.(?:(\w+)\.)?outputs\['([\w.]+)'\]", output, python)
        functions = {
            "and_": lambda *values: all(values),
            "not_": lambda value: not value,
            "eq": lambda one, other: one == other,
            "ne": lambda one, other: one != other,
            "canceled": lambda: False,
            "succeeded": lambda stage: stage in self.needs and self.results[stage],
        }
        return eval(python.strip(), functions | {"variables": self.variables})
