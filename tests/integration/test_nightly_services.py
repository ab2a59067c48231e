"""The pipelines' scripts and the documented policies, against stand-ins with the services' documented habits."""

import base64
import http.server
import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.support.ci_services import Azure, GitHub, Machine, load
from tests.support.s3 import Loopback, Sts, tool
from tests.support.tracker import Tracker
from tests.support.world import REPOSITORY, write_files

HOW_TO = REPOSITORY / "docs/how-to"
BLANKS = {"OWNER_ID": "11", "REPO_ID": "22", "OWNER": "team", "REPO": "wheels", "ACCOUNT": "111111111111"}
BLANKS |= {"TENANT": "0000-1111", "SUBJECT": "/eid1/c/pub/t/x/a/y/sc/organization/nightly", "BUCKET": "wheels"}
GITHUB_TOKEN = {"iss": "https://token.actions.githubusercontent.com", "aud": "sts.amazonaws.com"}
ENTRA_TOKEN = {
    "iss": "https://login.microsoftonline.com/0000-1111/v2.0",
    "aud": "fb60f99c-7a34-4190-8149-302f77469936",
    "azp": "499b84ac-1321-427f-aa17-267ca6975798",
    "sub": BLANKS["SUBJECT"],
}


def documented(name):
    return re.sub("|".join(BLANKS), lambda blank: BLANKS[blank[0]], (HOW_TO / name).read_text())


def trusted(claims):
    """Whether one of the documented trust policies admits a token, by IAM's rules for string conditions."""
    issuer = claims["iss"].removeprefix("https://")
    given = {f"{issuer}:aud": claims.get("azp", claims["aud"]), f"{issuer}:sub": claims["sub"]}
    compare = {"StringEquals": str.__eq__, "StringLike": fnmatchcase}
    return any(
        statement["Principal"]["Federated"].endswith(f":oidc-provider/{issuer}")
        and all(
            any(compare[operator](given[key], each) for each in ([wanted] if isinstance(wanted, str) else wanted))
            for operator, conditions in statement["Condition"].items()
            for key, wanted in conditions.items()
        )
        for service in ("github", "azure")
        for statement in json.loads(documented(f"policies/{service}-trust.json"))["Statement"]
    )


def run(script, *arguments, cwd=None, **variables):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    return subprocess.run([REPOSITORY / script, *arguments], cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("subject", "admitted"),
    [
        ("repo:team@11/wheels@22:ref:refs/heads/main", True),
        ("repo:team/wheels:ref:refs/heads/main", True),
        ("repo:team@99/wheels@98:ref:refs/heads/main", False),  # somebody else has taken the name
        ("repo:team@11/wheels@22:ref:refs/heads/experiment", False),
        ("repo:team@11/wheels@22:pull_request", False),
    ],
)
def test_githubs_trust_policy_fits_both_forms_of_subject(subject, admitted):
    assert trusted(GITHUB_TOKEN | {"sub": subject}) == admitted


def test_azures_token_gets_the_role_or_the_log_shows_its_claims():
    def trade(claims):
        token = f"header.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.signature"
        with Sts(lambda request: request["WebIdentityToken"] == token and trusted(claims) and "KEY") as sts:
            variables = {"idToken": token, "BUILD_BUILDID": "7", "AWS_ENDPOINT_URL": sts.endpoint}
            return run(".azure/assume-role", "arn:aws:iam::111111111111:role/nightly", **variables)

    assert trade(ENTRA_TOKEN).stdout.startswith("KEY ")
    assert trusted({name: value for name, value in ENTRA_TOKEN.items() if name != "azp"})
    refused = trade(ENTRA_TOKEN | {"sub": "/eid1/c/pub/t/x/a/y/sc/organization/dev"})
    assert refused.returncode == 1 and "sub: /eid1/c/pub/t/x/a/y/sc/organization/dev" in refused.stderr
    assert ENTRA_TOKEN["iss"] in refused.stderr and "signature" not in refused.stderr


class NewBucket(http.server.BaseHTTPRequestHandler):
    """Refuses a public policy until its block is lifted. `seen` is what it has accepted."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        blocked = self.path.endswith("?policy") and "<BlockPublicPolicy>false<" not in "".join(self.server.seen)
        self.server.seen += [] if blocked else [body]
        self.send_response_only(403 if blocked else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def test_the_documented_commands_open_a_new_bucket(tmp_path):
    (tmp_path / "policy.json").write_text(documented("policies/bucket.json"))
    (commands,) = re.findall(r"(?s)```sh\n(.*?)```", documented("bucket-policy.md"))
    with Loopback(NewBucket) as bucket:
        env = os.environ | {"AWS_ENDPOINT_URL": bucket.endpoint, "PATH": f"{tool('aws').parent}:{os.environ['PATH']}"}
        subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=env, check=True)
    block, policy = bucket.seen
    assert "<RestrictPublicBuckets>false<" in block and "<BlockPublicAcls>true<" in block
    assert json.loads(policy)["Statement"][0]["Sid"] == "EveryoneReads"


@pytest.fixture
def tracker():
    with Tracker() as server:
        yield server


def night(tracker, service, results="build=success smoke=skipped", **variables):
    given = {"RESULTS": results, "TOKEN": Tracker.TOKEN, "NIGHT_OWNER": "team/release", "BUILD_BUILDID": "7"}
    return run(".ci/tell-owner", **given | getattr(tracker, service) | variables)


def test_failed_nights_share_one_github_issue_which_a_good_night_closes(tracker):
    for results in ("lock=success build=failure", "smoke=cancelled", "publish=success attestation=failure"):
        assert night(tracker, "github", results).returncode == 0
    (issue,) = tracker.items
    first, second, third = issue["notes"]
    assert first.startswith("@team/release Last night: build ended as failure. ") and first.endswith("/actions/runs/7")
    assert "smoke ended as cancelled" in second and "ATTEST" in third and issue["state"] == "open"
    night(tracker, "github")
    assert [each["state"] for each in tracker.items] == ["closed"]


def test_failed_nights_share_one_azure_task(tracker):
    for results in ("build=SucceededWithIssues smoke=", "build=Failed", "smoke=Canceled", "build=Succeeded"):
        assert night(tracker, "azure", results, HEARTBEAT_URL="$(HEARTBEAT_URL)").returncode == 0
    (task,) = tracker.items
    assert task["owner"] == "team/release"
    assert [note.split(". See")[0].removeprefix("Last night: ") for note in task["notes"]] == [
        "build ended as failed",
        "smoke ended as canceled",
        "everything passed",
    ]


@pytest.mark.parametrize(("idle_days", "private", "warned"), [(40, False, 0), (47, False, 1), (59, True, 0)])
def test_the_owner_is_warned_once_before_github_turns_the_schedule_off(tracker, idle_days, private, warned):
    tracker.pushed -= timedelta(days=idle_days)
    tracker.repository["private"] = private
    night(tracker, "github")
    night(tracker, "github")
    last_day = f"{tracker.pushed + timedelta(days=60):%Y-%m-%d}"
    assert [last_day in note for issue in tracker.items for note in issue["notes"]] == [True] * warned


def test_a_report_that_cannot_be_made_fails_the_job_and_sends_no_heartbeat(tracker):
    heartbeat = {"HEARTBEAT_URL": f"{tracker.endpoint}/heartbeat"}
    tracker.repository["has_issues"] = False
    assert "Turn on Issues" in night(tracker, "github", "build=failure", **heartbeat).stderr
    assert "may write issues" in night(tracker, "azure", "build=Failed", TOKEN="weak", **heartbeat).stderr
    assert "/heartbeat" not in dict(tracker.seen)
    assert night(tracker, "github", **heartbeat).returncode == 0
    assert tracker.seen[-1] == ("/heartbeat", None)  # without the run's token


def test_two_nights_of_54_caches_fit_githubs_10_gb(tmp_path):
    files = [tmp_path / ".cache/ccache/a b" / str(number) for number in range(30)]
    files[0].parent.mkdir(parents=True)
    for number, file in enumerate(files):
        with file.open("wb") as sparse:
            sparse.truncate(10**7)
        os.utime(file, (number, number))
    assert run(".github/trim-cache", "10", "54", ".cache/ccache", ".cache/absent", cwd=tmp_path).returncode == 0
    kept = [file for file in files if file.exists()]
    assert kept == files[-9:] and 2 * 54 * sum(file.stat().st_size for file in kept) <= 10**10


@pytest.mark.parametrize(
    ("variable", "value", "freed"),
    [
        ("RUNNER_ENVIRONMENT", "github-hosted", True),
        ("AGENT_ISSELFHOSTED", "0", True),
        ("RUNNER_ENVIRONMENT", "self-hosted", False),
        ("AGENT_ISSELFHOSTED", "1", False),
    ],
)
def test_only_a_machine_that_is_thrown_away_has_its_disk_cleared(tmp_path, variable, value, freed):
    """PATH holds only stand-ins that print their arguments, so nothing is deleted or installed."""
    write_files(tmp_path, dict.fromkeys(("sudo", "python", "df", "dirname"), '#!/bin/sh\necho "$@" >&2\n'))
    variables = {"PATH": str(tmp_path), "RUNNER_ENVIRONMENT": "", "AGENT_ISSELFHOSTED": "", variable: value}
    done = run(".ci/prepare-runner", **variables)
    assert done.returncode == 0 and ("rm -rf /usr/local/lib/android" in done.stderr) == freed


@pytest.mark.parametrize("projects", ["apex", "torch, TorchVision"])
def test_a_night_of_torchvision_gets_the_image_libraries(tmp_path, projects):
    write_files(tmp_path, dict.fromkeys(("sudo", "python"), '#!/bin/sh\necho "$@" >&2\n'))
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "RUNNER_ENVIRONMENT": "", "AGENT_ISSELFHOSTED": ""}
    said = run(".ci/prepare-runner", "3.12", projects, **variables).stderr
    assert ("libjpeg-dev libpng-dev" in said) == (projects != "apex")


@pytest.mark.parametrize("kind", [GitHub, Azure])
def test_a_build_hands_on_its_verdicts_and_not_its_last_good_wheel(world, kind):
    cell = world.root / "job/.work/dist/cell"
    write_files(cell, dict.fromkeys(("a.whl", "verdicts/1.json", "last-good/a.whl", "extra/last-good/b.whl"), ""))
    with kind(world, runners={}) as service:
        machine, paths = Machine(world.root / "job", {}), [".work/dist"]
        if kind is GitHub:
            steps = load(".github/workflows/nightly.yml")["jobs"]["build"]["steps"]
            (paths,) = (step["with"]["path"].split() for step in steps if "upload-artifact" in step.get("uses", ""))
        else:
            machine.bash(load("azure-pipelines.yml")["stages"][1]["jobs"][0]["steps"][-2]["bash"], {})
        packed = service.pack(machine, paths) / "cell"
    assert {str(path.relative_to(packed)) for path in packed.rglob("*.*")} == {"a.whl", "verdicts/1.json"}


@pytest.mark.parametrize("pipeline", [".github/workflows/nightly.yml", "azure-pipelines.yml"])
def test_every_publish_of_a_pipeline_keeps_a_copy_of_torch(pipeline):
    commands = re.findall(r'invoke publish "--\$CHANNEL".*', (REPOSITORY / pipeline).read_text())
    assert commands and all("--with-torch" in command for command in commands)
