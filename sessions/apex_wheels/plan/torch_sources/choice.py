"""Which index and which version a cell gets: the newest that can be installed for its Python and its GPUs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.version import Version

from apex_wheels.plan.packages import IndexNeeds, Lacking, TorchIndex, best_file
from apex_wheels.plan.torch_sources.base import BeingPublished, LockRequest
from apex_wheels.records.settings import Index
from apex_wheels.system.errors import NotReady, UpstreamError
from apex_wheels.system.versions import rocm_of, torch_age

PUBLISHING_TAKES = timedelta(hours=3)


@dataclass(frozen=True)
class Demand:
    """A torch of the branch, or an SDK to build one with."""

    title: str
    project: str  # whose versions are the candidates
    exact: Version | None
    admits: Callable[[Version], bool]
    requirements: Callable[[TorchIndex, Version, Sequence[str]], list[str]]  # of one version, for these device extras
    prefers_release: bool = False  # on any index, to an alpha on the first

    def candidates(self, offered: Iterable[Version]) -> list[Version]:
        if not self.exact:
            return [version for version in offered if self.admits(version)]
        # As for pip, 2.9.1 means any 2.9.1+rocmX.
        return [each for each in offered if each.public == str(self.exact) and rocm_of(each)] or [self.exact]


@dataclass(frozen=True)
class IndexChoice:
    index: TorchIndex
    login_url: str  # the index's, with its credentials
    multi_arch: bool
    version: Version
    needs: IndexNeeds
    note: str  # why this is not the newest version, or not from the first index


def choose(request: LockRequest, demand: Demand) -> IndexChoice:
    """Take the first of the branch's indexes that can supply the cell.

    AMD may take a whole host of nightlies away, so a stable index also stands in for one that cannot be read.
    """
    reasons: list[str] = []
    passed_over: dict[Version, str] = {}
    alpha: IndexChoice | None = None
    unreadable: UpstreamError | None = None
    for configured in request.config.indexes_of(request.cell.torch):
        is_stable = configured in request.config.stable_indexes
        if unreadable and not is_stable:
            continue
        url = _url_for_cell(request, configured)
        multi_arch = not configured.per_family
        index = _open(request, url)
        chips = request.config.families[request.cell.gfx].chips if multi_arch else ()
        try:
            found, broken = _newest_whole_set(request, demand, index, chips)
        except UpstreamError as error:
            refuses_login = url != index.url and isinstance(error, NotReady)
            if isinstance(error, BeingPublished) or refuses_login:
                raise  # the index is there, so no other may stand in for it
            if not (alpha and is_stable):
                unreadable = unreadable or error
            reasons.append(f"{index.url}: it cannot be read")
            continue
        passed_over |= broken
        if found:
            version, needs = found
            newest = max((version, *passed_over), key=torch_age)
            note = f"{version} is not the newest: {passed_over[newest]}." if newest != version else ""
            if is_stable and reasons and not alpha:
                note = f"{version} comes from the stable index {index.url}, since {reasons[0]}."
            choice = IndexChoice(index, url, multi_arch, version, needs, note)
            if not (demand.prefers_release and version.is_prerelease):
                return choice
            alpha = alpha or choice  # a later index may have the release
        said = list(broken.values()) or [f"it has no {demand.title}"]
        # The newest may lack something by accident. What all of them lack shows in the last that was tried.
        reasons += [f"{index.url}: {reason}" for reason in dict.fromkeys((said[0], said[-1]))]
    listed = "".join(f"\n  {reason}" for reason in reasons)
    if unreadable:
        others = f"\nNo other index stands in for it:{listed}" if reasons[1:] else ""
        raise type(unreadable)(unreadable.cause + others, unreadable.hint)
    if alpha:
        return alpha
    raise NotReady(
        f"No index has {demand.title} that can be installed for Python {request.cell.python} and {request.cell.gfx}:"
        + listed,
        f'Set `index` or `version` under [torch."{request.cell.torch}"] in apex-wheels.toml, or exclude the cell. '
        "A private index may hide its pages until its `url` has credentials.",
    )


def _open(request: LockRequest, url: str) -> TorchIndex:
    patience = request.config.environment.patience_seconds
    return request.memo(("index", url), lambda: TorchIndex(url, patience, request.cache))


def _url_for_cell(request: LockRequest, index: Index) -> str:
    chips = request.config.families[request.cell.gfx].chips
    family = request.memo(("family", chips), lambda: request.config.covering_family(chips))
    return index.url.replace("{family}", family or request.cell.gfx)


def _newest_whole_set(
    request: LockRequest, demand: Demand, index: TorchIndex, chips: Sequence[str]
) -> tuple[tuple[Version, IndexNeeds] | None, dict[Version, str]]:
    """The newest version that can be installed, if there is one, and what is wrong with each newer one."""
    python, offered = request.cell.python, index.versions(demand.project)
    candidates = request.memo(("candidates", index.url, demand.title), lambda: demand.candidates(offered))
    broken: dict[Version, str] = {}
    scarce_chip = None
    for version in candidates:
        if scarce_chip and version not in index.versions(f"amd-torch-device-{scarce_chip}"):
            continue  # one page spares the metadata of every night that lacks this GPU
        try:
            file = best_file(offered.get(version, ()), python)
            if file and file.yanked and version != demand.exact:
                raise Lacking("it was yanked")
            return (version, index.needs(demand.requirements(index, version, chips), python)), broken
        except Lacking as lack:
            subject = f"{demand.project} {version}"
            broken[version] = f"{subject} cannot be installed, because {lack.cause.replace(subject, 'it')}"
            if request.may_wait and len(broken) == 1 and _is_being_published(index, demand.project, version):
                raise BeingPublished(f"{index.url}: {broken[version]}.", "Try again later.") from None
            if demand.project == "torch" and lack.chip in chips:
                scarce_chip = lack.chip
    return None, broken


def _is_being_published(index: TorchIndex, project: str, version: Version) -> bool:
    """The date in the version counts before the times of its files, which may be new on a mirror."""
    now = datetime.now(UTC)
    night = re.search(r"a(20\d{6})", str(version))
    if night and night[1] < f"{now - timedelta(days=2):%Y%m%d}":
        return False
    files = index.versions(project).get(version, ())
    uploads = list(filter(None, (index.facts(file).uploaded for file in files)))
    return now - max(uploads) < PUBLISHING_TAKES if uploads else bool(night)
