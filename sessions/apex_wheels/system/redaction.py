"""The one filter that keeps credentials out of the logs, messages and records on a user's own machines.

It knows credentials by their form. What gets published does not rest on that: see `records/public.py`.
"""

import functools
import hashlib
import json
import re
from collections.abc import Mapping

WITHHELD = re.compile(r"withheld_[0-9a-f]{12}")
_USERINFO = re.compile(r"\b((?:https?|s3|redis|ftp)://)[^/\s]*@", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s]*@")  # in any other scheme, such as ssh, the user's name is no secret
_QUERY_SECRET = re.compile(
    r"([?&][\w-]{0,30}(?:token|signature|sig|password|secret|key|keyid|credential|auth)=)[^&#\s\"'\\]+", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|SECRET|LICEN[CS]E|PRIVATE)_?KEY)$", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # a shorter value would be found inside ordinary words
_hidden: dict[str, str] = {}


@functools.cache
def withheld(value: str) -> str:
    """What stands in a record for a value. Whoever has the value can tell that it is the same one."""
    if WITHHELD.fullmatch(value):
        return value
    secret = _without_logins(value).encode(errors="replace")
    digest = hashlib.scrypt(secret, salt=b"apex-wheels", n=2**12, r=8, p=1, dklen=6)  # slow, to hinder guessing
    return f"withheld_{digest.hex()}"


def hide_secret_variables(variables: Mapping[str, str]) -> None:
    """From now on, `redact` withholds the value of each variable that is named as secrets are, wherever it stands."""
    for name, value in variables.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            as_json = json.dumps(value, ensure_ascii=False)[1:-1]
            _hidden.update(dict.fromkeys((value, as_json), withheld(value)))


def redact(text: str) -> str:
    """`text` without the credentials of its URLs, and without the values of secret variables."""
    for secret in sorted(_hidden, key=len, reverse=True):
        text = text.replace(secret, _hidden[secret])
    return _without_logins(text)


def _without_logins(text: str) -> str:
    if "@" in text:  # The patterns are slow on a long text.
        text = _USERINFO.sub(r"\1", text)
        text = _PASSWORD.sub(r"\1@", text)
    return _QUERY_SECRET.sub(r"\1", text)
