"""The part of a catalog's entry that says which torch a wheel needs, and where each of its files lies."""

from urllib.parse import unquote, urljoin, urlsplit

from apex_wheels.plan.torch_sources import locked_source
from apex_wheels.projects import project_named
from apex_wheels.publish.file_names import identify, parse_version
from apex_wheels.records.manifest import Manifest
from apex_wheels.system.errors import Refused
from apex_wheels.system.model import Model, Url
from apex_wheels.system.redaction import redact

COPIES = "_torch/"  # under the root, so that all its indexes share one copy of each file
TO_ROOT = "../../"  # from an index


class PinnedFile(Model):
    """A wheel or an sdist that install lines name by its address."""

    url: Url  # absolute, or relative to the index if it lies under the same root
    sha256: str | None = None
    size: int | None = None  # of one that lies upstream, whose hash cannot be checked without downloading it
    has_metadata: bool | None = None  # its page promises a metadata file

    @property
    def name(self) -> str:
        return unquote(self.url.rpartition("/")[2])

    @property
    def project(self) -> str:
        return self._identity[0]

    @property
    def version(self) -> str:
        return self._identity[1]

    @property
    def is_upstream(self) -> bool:
        return bool(urlsplit(self.url).scheme)

    @property
    def copy_key(self) -> str | None:
        """Its key under the root, if `publish --with-torch` put it there."""
        return unquote(self.url.removeprefix(TO_ROOT)) if self.url.startswith(TO_ROOT + COPIES) else None

    def address(self, index_url: str) -> str:
        return urljoin(index_url, self.url)

    @property
    def _identity(self) -> tuple[str, str]:
        identity = identify(self.name)
        if not identity:
            raise Refused(f"The catalog names {self.url}, which is neither a wheel nor an sdist.")
        return identity


class RequiredTorch(Model):
    """The torch that a wheel needs, and where users get it."""

    version: str
    index: Url | None = None
    extras: tuple[str, ...] = ()
    prereleases: tuple[str, ...] = ()  # only the first format has any
    preinstalled: bool = False  # no index is known to have it
    files: tuple[PinnedFile, ...] | None = None  # of torch and ROCm's run-time packages, where they are known
    compiler: PinnedFile | None = None  # for ops that compile on first use
    vetted: bool = False  # its addresses are known to hold no secret. Earlier releases did not look

    @classmethod
    def of(cls, manifest: Manifest) -> "RequiredTorch":
        packages = manifest.lock.packages_of(manifest.matrix_cell)
        version = manifest.versions.torch if manifest.versions else packages.torch
        own_torch = manifest.wheel if project_named(manifest.project).provides_torch else manifest.torch_wheel
        if own_torch:
            version = own_torch.version
        source = locked_source(packages)
        return cls(
            version=version,
            index=redact(packages.index) if packages.index and not source.preinstalled else None,
            extras=source.extras(manifest.family.chips),
            preinstalled=source.preinstalled,
        )

    @property
    def all_files(self) -> list[PinnedFile]:
        return [*(self.files or ()), *filter(None, [self.compiler])]

    @property
    def unlocated(self) -> bool:
        """An earlier release published the wheel without the addresses of its torch."""
        return self.files is None and self.index is not None

    def with_extras(self, project: str) -> str:
        return f"torch[{','.join(self.extras)}]" if self.extras and project == "torch" else project

    def is_met_by(self, version: str) -> bool:
        return parse_version(version) == parse_version(self.version)
