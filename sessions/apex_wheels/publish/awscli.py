"""Reaches S3 as awscli does, with the user's profiles, sign-ins, endpoints and retries.

Each request is one `aws s3api` command. Starting one costs as much as 80 requests, so where botocore, the library
under awscli, is installed, its client sends the same requests from this process.
"""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from apex_wheels.system import process
from apex_wheels.system.errors import UsageError

logger = logging.getLogger(__name__)

Document = dict[str, Any]
# An operation of the S3 API, its parameters, and the file that its body comes from or goes to.
Call = Callable[[str, Document, Path | None], Document]

_CONNECTIONS = 16


class AwsError(Exception):
    """What awscli said, which is the same from its library and from its command."""

    @property
    def code(self) -> str:
        """S3's error code or HTTP status. Empty if S3 never answered."""
        found = re.search(r"An error occurred \((\w+)\) when calling", str(self))
        return found[1] if found else ""


def connect(timeout: int) -> Call:
    program = shutil.which("aws")
    try:
        return functools.partial(_interruptible, _client(timeout))
    except ImportError:
        if not program:
            raise UsageError(
                "Publishing to S3 needs awscli, and there is no `aws` on PATH.",
                "Install awscli v2, or run `pip install 'apex-wheels[s3]'`.",
            ) from None
        logger.info("Starting %s for each request. With apex-wheels[s3] installed, this is many times faster.", program)
    except Exception as error:  # awscli may know a setting or a way to sign in that this botocore does not
        if not program:
            raise AwsError(str(error)) from None
        logger.info("Starting %s for each request, because botocore says: %s", program, error)
    return _Program(program, timeout).call


def _client(timeout: int) -> Any:
    from botocore.config import Config
    from botocore.credentials import JSONFileCache, create_credential_resolver
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session = Session()
    # Times stay as S3 sent them, as in awscli v1. Parsing them is most of the work of a long listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=lambda sent: sent)
    region = os.environ.get("AWS_REGION") or None  # awscli v2 reads it, and botocore does not
    # The roles that `aws` has assumed are shared, so that a profile with MFA does not ask for another code.
    roles = JSONFileCache(Path("~/.aws/cli/cache").expanduser())
    session.register_component("credential_provider", create_credential_resolver(session, roles, region))
    credentials = session.get_credentials()
    if not credentials:
        raise NoCredentialsError
    credentials.get_frozen_credentials()  # any prompt comes now, and not from eight threads
    config = Config(connect_timeout=timeout, read_timeout=timeout, max_pool_connections=_CONNECTIONS)
    client = session.create_client("s3", region_name=region, config=config)
    if "IfMatch" not in client.meta.service_model.operation_model("PutObject").input_shape.members:
        raise ImportError("this botocore is too old for conditional writes")
    return client


def _interruptible(client: Any, operation: str, parameters: Document, file: Path | None) -> Document:
    """Sends the request from a thread that can be left behind, since nothing else stops an upload at Ctrl-C."""
    answer: Future[Document] = Future()

    def send() -> None:
        try:
            answer.set_result(_request(client, operation, parameters, file))
        except Exception as error:
            answer.set_exception(AwsError(str(error) or repr(error)))

    threading.Thread(target=send, daemon=True).start()
    while not wait([answer], timeout=0.1).done:
        process.check_interrupted()
    return answer.result()


def _request(client: Any, operation: str, parameters: Document, file: Path | None) -> Any:
    if operation == "presign":
        return {"Url": client.generate_presigned_url("get_object", parameters)}
    if operation == "list_objects_v2":
        return client.get_paginator(operation).paginate(**parameters).build_full_result()
    if operation == "put_object" and file:
        with file.open("rb") as body:
            return client.put_object(Body=body, **parameters)
    result = getattr(client, operation)(**parameters)
    if file:
        with contextlib.closing(result.pop("Body")) as body, file.open("wb") as copy:
            shutil.copyfileobj(body, copy, 2**20)
    return result


class _Program:
    def __init__(self, program: str, timeout: int) -> None:
        self._program = program
        self._options = ["--output=json", f"--cli-connect-timeout={timeout}", f"--cli-read-timeout={timeout}"]
        self._slots = threading.Semaphore(min(2 * len(os.sched_getaffinity(0)), _CONNECTIONS))

    def call(self, operation: str, parameters: Document, file: Path | None) -> Document:
        if operation == "presign":
            return {"Url": self._run(["s3", "presign", "s3://{Bucket}/{Key}".format(**parameters)]).strip()}
        arguments = ["s3api", operation.replace("_", "-")]
        for name, value in parameters.items():
            flag = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()
            arguments.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
        if file:
            arguments.append(f"--body={file}" if operation == "put_object" else str(file))
        document: Document = json.loads(self._run(arguments).strip() or "{}")
        return document

    def _run(self, arguments: list[str]) -> str:
        quiet = {"AWS_PAGER": "", "AWS_CLI_AUTO_PROMPT": "off", "AWS_CLI_ERROR_FORMAT": "legacy"}
        with self._slots:
            result = process.run([self._program, *arguments, *self._options], env=os.environ | quiet, check=False)
        if not result.ok:
            raise AwsError(result.tail(5))
        return result.stdout
