"""How the cost of `publish`, `prune` and `verify-index --repair` grows with the index.

`python -m tools.benchmarks.publish` counts time and requests on a MinIO on loopback, after `.ci/install-s3`. With
`--growth` it compares 13,500 wheels with 1,350 in a folder. It exits 1 if a limit is passed.
"""

import argparse
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from apex_wheels.plan.config import load_config
from apex_wheels.plan.matrix import Selection
from apex_wheels.publish import gate, upload
from apex_wheels.publish.catalog import Entry, read_metadata
from apex_wheels.publish.destination import Destination
from apex_wheels.records.channels import Channel
from apex_wheels.records.facts import Fact
from apex_wheels.records.lock import Packages
from apex_wheels.records.manifest import WheelFile
from apex_wheels.system.workspace import Workspace, sha256_of
from tests.support.results import VERSION, make_result, make_wheel
from tests.support.s3 import KEY, SECRET, Minio, Relay, running_minio, tool
from tests.support.sites import INDEX, BucketSite, FolderSite

PAYLOAD = random.Random(0).randbytes(2**20)
Cell = tuple[str, str, str]
ONE_CELL = ("3.12", "release/2.9", "gfx94X-dcgpu")
_BRANCHES = ("release/2.9", "release/2.10", "nightly")
_MOST_GROWTH = 12
_serial = itertools.count(1)


def new_version() -> str:
    return VERSION.replace("1432", str(next(_serial)))


def _of_night(model: gate.Candidate, night: int) -> gate.Candidate:
    """Another wheel like this one, for that night's torch. A whole result folder for each would take far longer."""
    assert model.smoke
    version, manifest = new_version(), model.manifest
    path = make_wheel(model.folder, "apex", version, tag=f"cp{manifest.python.replace('.', '')}-none-any")
    wheel = WheelFile(name=path.name, version=version, sha256=sha256_of(path), size=path.stat().st_size)
    packages = {"only": Packages(torch=f"2.9.1+rocm7.2.4.post{night}")}
    manifest = manifest.changed(wheel=wheel, lock=manifest.lock.changed(packages=packages))
    smoke, metadata = model.smoke.changed(wheel=wheel.name, wheel_sha256=wheel.sha256), read_metadata(path, path.name)
    entry = Entry.of(manifest, metadata, smoke)
    return gate.Candidate(model.folder, manifest, smoke, (Fact.of_test(smoke),), "", metadata, entry)


def fill(site: BucketSite | FolderSite, scratch: Path, wheels: int, cells: Sequence[Cell] = (ONE_CELL,)) -> None:
    """Really publishes so many wheels, records and all. Each round of the cells is a night with a new torch."""
    config = load_config(scratch)
    destination, policy = Destination("dev", Channel(), site.to.rstrip("/"), None), gate.Policy(config)
    home = Path(tempfile.mkdtemp(dir=scratch))
    for cell in cells:
        make_result(home / "dist", *cell, version=new_version())
    models = gate.judge(Workspace(home, home, home), Selection(), policy, None).candidates
    candidates = [_of_night(models[number % len(cells)], number // len(cells)) for number in range(wheels)]
    with destination.open() as store:
        upload.carry_out(destination, store, upload.plan(store, gate.Judged(candidates, [], {}), policy), policy)
    shutil.rmtree(home)
    assert len(site.json_files()) == wheels


def filled_site(minio: Minio, scratch: Path, wheels: int) -> BucketSite:
    site = BucketSite(minio)
    fill(site, scratch, wheels)
    return site


def cpu_seconds(home: Path, site: FolderSite, *words: str) -> float:
    """Of one whole command. Unlike the time on the clock, that hardly depends on what else the machine does."""
    command = [str(Path(sys.executable).with_name("apex-wheels")), *words, "--dev", "--to", site.to]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def upkeep_of(scratch: Path, wheels: int) -> dict[str, float]:
    """Half of the wheels are old enough to be pruned, so the prune has many to delete and many to keep."""
    home = Path(tempfile.mkdtemp(dir=scratch))
    site = FolderSite(home / "index")
    cells = [(f"3.{minor}", branch, ONE_CELL[2]) for minor in range(10, 15) for branch in _BRANCHES]
    fill(site, scratch, wheels, cells)
    for cell in cells:
        make_result(home / ".work" / "dist", *cell, version=new_version(), packages={"torch": "2.9.2+rocm7.2.4"})
    seconds = {"publish 15 cells": cpu_seconds(home, site, "publish")}
    path = site.root / INDEX / "_catalog.json"
    path.write_bytes(path.read_bytes()[:1000])
    seconds["repair a damaged catalog"] = cpu_seconds(home, site, "verify-index", "--repair")
    assert len(site.json_files()) == wheels + len(cells)
    catalog = json.loads(path.read_bytes())
    for file in sorted(catalog["files"], key=lambda file: file["uploaded"])[: wheels // 2]:
        file["uploaded"] = "2020-01-01T00:00:00Z"
    path.write_text(json.dumps(catalog))
    seconds["prune half"] = cpu_seconds(home, site, "prune", "--older-than", "30", "--yes")
    assert len(site.json_files()) == wheels + len(cells) - wheels // 2
    shutil.rmtree(home)
    return seconds


def measure_growth(scratch: Path, wheels: int) -> bool:
    small, large = upkeep_of(scratch, wheels // 10), upkeep_of(scratch, wheels)
    print(f"| Command | CPU seconds, {wheels // 10:,} wheels | {wheels:,} wheels | Ratio (limit {_MOST_GROWTH}) |")
    print("|---|---|---|---|")
    for name, seconds in small.items():
        print(f"| {name} | {seconds:.1f} | {large[name]:.1f} | {large[name] / seconds:.1f} |")
    return all(large[name] <= _MOST_GROWTH * seconds for name, seconds in small.items())


def timed_publish(site: BucketSite, scratch: Path, cells: list[Cell], endpoint: str) -> float:
    """The whole command, from its start to its end, with new wheels."""
    home = Path(tempfile.mkdtemp(dir=scratch))
    for cell in cells:
        make_result(home / ".work" / "dist", *cell, version=new_version(), payload=PAYLOAD)
    command = [str(Path(sys.executable).with_name("apex-wheels")), "publish", "--dev", "--to", site.to]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=home, env=os.environ | {"AWS_ENDPOINT_URL": endpoint}, capture_output=True)
    seconds = time.perf_counter() - started
    assert done.returncode == 0 and done.stdout.count(b"Published ") == len(cells), done.stderr.decode()
    return seconds


def measure(minio: Minio, scratch: Path, runs: int) -> bool:
    matrix = load_config(scratch).matrix
    thirty = [(python, "release/2.9", gfx) for gfx in matrix.families for python in matrix.pythons][:30]
    one = [ONE_CELL]
    small, large = filled_site(minio, scratch, 200), filled_site(minio, scratch, 2000)
    cases = {
        "1 cell, 200 wheels there": (lambda: small, one),
        "1 cell, 2,000 wheels there": (lambda: large, one),
        "1 cell, new bucket": (lambda: BucketSite(minio), one),
        "30 cells in 6 families, new bucket": (lambda: BucketSite(minio), thirty),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _, (name, (site, cells)) in itertools.product(range(runs), cases.items()):  # in turns, so drift hits all alike
        times[name].append(timed_publish(site(), scratch, cells, minio.endpoint))

    print(f"| Publishing | Seconds, median of {runs} | Requests | Further listing pages |\n|---|---|---|---|")
    seconds, requests = [statistics.median(each) for each in times.values()], []
    for median, (name, (site, cells)) in zip(seconds, cases.items(), strict=True):
        with Relay(minio) as relay:  # counted in a run of its own, since the relay takes time
            timed_publish(site(), scratch, cells, relay.endpoint)
        pages = sum("continuation-token" in path for _, path in relay.seen)
        requests.append(len(relay.seen) - pages)
        print(f"| {name} | {median:.2f} | {requests[-1]} | {pages} |")
    growth, batch = seconds[1] / seconds[0], seconds[3] / seconds[2]
    print(
        f"\n2,000 wheels against 200: {growth:.2f} times the time (limit 2), {requests[1] - requests[0]} more requests"
    )
    print(f"30 cells against one: {batch:.2f} times the time (limit 5)")
    return requests[0] == requests[1] and growth <= 2 and batch <= 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--growth", type=int, nargs="?", const=13_500, metavar="WHEELS")
    options = parser.parse_args()
    for variable in [each for each in os.environ if each.startswith(("AWS_", "APEX_WHEELS_"))]:
        del os.environ[variable]
    if options.growth:
        with tempfile.TemporaryDirectory() as name:
            return 0 if measure_growth(Path(name), options.growth) else 1
    with tempfile.TemporaryDirectory() as name, running_minio(Path(name)) as minio:
        os.environ.update(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL=minio.endpoint,
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            PATH=f"{tool('aws').parent}{os.pathsep}{os.environ['PATH']}",
        )
        print(subprocess.check_output(["aws", "--version"], text=True).strip(), f"on {os.cpu_count()} cores\n")
        return 0 if measure(minio, Path(name), options.runs) else 1


if __name__ == "__main__":
    sys.exit(main())
