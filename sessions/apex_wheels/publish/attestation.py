"""A CI service's signed statement of which run made the wheels. It is published beside each wheel that it names."""

import base64
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from apex_wheels.publish.catalog import ATTESTATION
from apex_wheels.publish.index_plan import IndexPlan
from apex_wheels.system.errors import UsageError
from apex_wheels.system.model import read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attestation:
    """A Sigstore bundle. Its signature is for the user's verifier to check."""

    bundle: bytes
    digests: frozenset[str]

    @classmethod
    def read(cls, path: Path) -> "Attestation":
        bundle = read_json(path)
        try:
            statement = json.loads(base64.b64decode(bundle["dsseEnvelope"]["payload"]))
            digests = frozenset(subject["digest"]["sha256"] for subject in statement["subject"])
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"{path} is not a Sigstore bundle of an in-toto statement.",
                "On GitHub, pass the `bundle-path` output of actions/attest.",
            ) from None
        return cls(json.dumps(bundle).encode(), digests)

    def attach(self, plans: Sequence[IndexPlan]) -> None:
        """A wheel that already has an attestation keeps its first."""
        for plan in plans:
            for wheel in plan.wheels:
                key = plan.index.folder + wheel.entry.record(ATTESTATION)
                if wheel.entry.sha256 not in self.digests:
                    logger.warning("The attestation does not name %s, which is published without it.", wheel.name)
                elif wheel.action == "add" or not plan.index.store.stat(key):
                    wheel.files[key] = self.bundle
