"""A store in an S3 bucket. Every write is one conditional PutObject with a checksum; copies ignore conditions."""

import base64
import contextlib
import functools
import re
import tempfile
import uuid
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from apex_wheels.publish import awscli
from apex_wheels.publish.awscli import AwsError, Document
from apex_wheels.publish.store import Content, FolderListing, ListedFile, LocalFile, Stat, Store, digest_of
from apex_wheels.system.errors import ApexWheelsError, StageFailed, UpstreamError, UsageError

_ABSENT = {"NoSuchKey", "404", "NotFound"}
_LOST_RACE = {"PreconditionFailed", "412", "ConditionalRequestConflict", "409", "NoSuchKey"}
_DENIED = {"AccessDenied", "AllAccessDisabled", "Forbidden", "403", "401"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_SIGN_IN = "Set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or log in again with `aws`."
_AWS_HOST = re.compile(
    r"(?P<service>(.+\.)?s3(-fips)?(\.dualstack)?)([.-][a-z]{2}(-[a-z]+)+-\d+)?\.(?P<domain>amazonaws\.com(\.cn)?)"
)
_SERVER_TROUBLE = re.compile(r"5\d\d|InternalError|ServiceUnavailable|SlowDown\w*|RequestTimeout")


@contextlib.contextmanager
def open_bucket(bucket: str, prefix: str, timeout: int) -> Iterator["S3Store"]:
    try:
        call = awscli.connect(timeout)
    except AwsError as error:
        raise UsageError(f"AWS credentials are missing or not valid: {error}", _SIGN_IN) from None
    with tempfile.TemporaryDirectory(prefix="apex-wheels-s3-") as scratch:
        yield S3Store(bucket, prefix, call, Path(scratch))


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str, call: awscli.Call, scratch: Path) -> None:
        self.location = f"s3://{bucket}/{prefix}".removesuffix("/")
        self._bucket, self._prefix, self._call, self._scratch = bucket, prefix, call, scratch

    def url(self) -> str:
        return self._url

    @functools.cached_property
    def _url(self) -> str:
        # A signed address, less its signature, follows the user's endpoint, region and addressing style.
        signed = self._ask("presign", Key=f"{self._prefix}x") or {}
        url = urlsplit(str(signed["Url"]))._replace(query="")
        # AWS's tools find a bucket from any region's address. Installers get 301 or 400 there.
        host = _AWS_HOST.fullmatch(url.netloc)
        if host:
            bucket = self._ask("head_bucket", unless=_DENIED) or {}
            if region := bucket.get("BucketRegion"):
                url = url._replace(netloc=f"{host['service']}.{region}.{host['domain']}")
        return url.geturl().removesuffix("x")

    def page_keys(self, folder: str) -> list[str]:
        # A bare endpoint serves `apex/` only from a key of that very name; a CDN asks for index.html.
        return [f"{folder}index.html", folder] if self._prefix + folder else ["index.html"]

    def stat(self, key: str) -> Stat | None:
        head = self._ask("head_object", unless=_ABSENT, Key=self._prefix + key)
        return None if head is None else Stat(head["ETag"], _known_sha256(head))

    def read(self, key: str) -> tuple[bytes, str] | None:
        with self._scratch_file() as path:
            found = self._ask("get_object", path, _ABSENT, Key=self._prefix + key)
            return None if found is None else (path.read_bytes(), found["ETag"])

    @contextlib.contextmanager
    def fetch(self, key: str) -> Iterator[Path | None]:
        with self._scratch_file() as path:
            yield None if self._ask("get_object", path, _ABSENT, Key=self._prefix + key) is None else path

    def put(self, key: str, content: Content, replacing: str | None = None) -> bool:
        sha256 = digest_of(content)
        parameters: Document = {
            "Key": self._prefix + key,
            "ChecksumAlgorithm": "SHA256",
            "ChecksumSHA256": base64.b64encode(bytes.fromhex(sha256)).decode(),
            "Metadata": {"sha256": sha256},
            "ContentType": _content_type(key),
            "CacheControl": "max-age=31536000, immutable" if ".whl" in key else "no-cache",
        } | ({"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"})
        with self._scratch_file() as path:
            if isinstance(content, bytes):
                path.write_bytes(content)
            body = content.path.absolute() if isinstance(content, LocalFile) else path
            return self._ask("put_object", body, _LOST_RACE, **parameters) is not None

    def listing(self, folder: str) -> FolderListing:
        prefix = self._prefix + folder
        pages = self._ask("list_objects_v2", Prefix=prefix, Delimiter="/") or {}
        files = {
            item["Key"].removeprefix(prefix): ListedFile(
                item["Size"], item["ETag"].strip('"'), datetime.fromisoformat(item["LastModified"])
            )
            for item in pages.get("Contents") or ()
            if item["Key"] != prefix
        }
        folders = {item["Prefix"].removeprefix(prefix).removesuffix("/") for item in pages.get("CommonPrefixes") or ()}
        return FolderListing(files, folders - {""})

    def delete(self, key: str) -> None:
        self._ask("delete_object", Key=self._prefix + key)

    def _ask(
        self, operation: str, file: Path | None = None, unless: set[str] | None = None, **parameters: Any
    ) -> Document | None:
        """S3's answer, or None for one of the error codes in `unless`. awscli has done the retries."""
        try:
            return self._call(operation, {"Bucket": self._bucket, **parameters}, file)
        except AwsError as error:
            if unless and error.code in unless:
                return None
            raise self._explained(error, parameters.get("Key") or parameters.get("Prefix", "")) from None

    def _explained(self, error: AwsError, key: str) -> ApexWheelsError:
        said = f"s3://{self._bucket}/{key}: {str(error).strip()}"
        if error.code == "NoSuchBucket":
            return UsageError(f"The bucket {self._bucket} does not exist. {said}", "Check its name, or create it.")
        if error.code in _DENIED:
            return UsageError(
                f"Access denied. {said}",
                "Publishing needs s3:ListBucket, s3:GetObject and s3:PutObject; pruning also s3:DeleteObject.",
            )
        unanswered = "" if error.code else str(error)
        if _SERVER_TROUBLE.fullmatch(error.code) or re.search(r"(?i)time(d )?out|connect|incomplete", unanswered):
            return UpstreamError(
                f"S3 is unreachable or failing. {said}",
                "Check the endpoint and the network, then run the same command again: it finishes what is missing.",
            )
        if error.code in _BAD_CREDENTIALS or re.search(r"(?i)credential|token|profile|session", unanswered):
            return UsageError(f"AWS credentials are missing or not valid. {said}", _SIGN_IN)
        if "Unknown options" in unanswered:
            return UsageError(
                f"The `aws` on PATH is too old for conditional writes. {said}",
                "Upgrade it, or run `pip install 'apex-wheels[s3]'`.",
            )
        return StageFailed(f"S3 request failed. {said}", "Both awscli and the server must support conditional writes.")

    @contextlib.contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        path = self._scratch / uuid.uuid4().hex
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def _content_type(key: str) -> str:
    if not key or key.endswith(("/", ".html")):
        return "text/html; charset=utf-8"
    if key.endswith("/index.json"):
        return "application/vnd.pypi.simple.v1+json"
    if key.endswith(".txt"):
        return "text/plain; charset=utf-8"
    return "application/json" if key.endswith(".json") else "application/octet-stream"


def _known_sha256(head: Document) -> str | None:
    """From our metadata or TheRock's. After a multipart upload, S3's own checksum is not the file's."""
    metadata = {name.lower(): value for name, value in head.get("Metadata", {}).items()}
    for name in ("sha256", "checksum-sha256"):
        if re.fullmatch(r"[0-9a-f]{64}", metadata.get(name, "")):
            return str(metadata[name])
    return None
