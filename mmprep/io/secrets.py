"""A URL may hold a password, or a query that signs it. Neither is ever written to a file or into a message."""

import base64
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from mmprep.io.copies import user_cache

# These also run over rows as JSON text, where an escape may spell part of a URL, or end it. Each takes linear time.
# Those that see every row start with a plain character, to which a search can skip.
_AUTHORITY = re.compile(r"://(?![^/\s\":@?#]*+(?::\d*+)?[?#])([^/\s\"]*)@")  # A host and a query are no user.
_HTTP_URL = re.compile(r"[Hh](?<!\w.)(?i:ttps?://(?:[^\s\"\\]|\\u)*+)")
_REST_OF_URL = re.compile(r"://(?:[^\s\"\\]|\\u)*+")
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.%-]++)=([^&;#?'<>,()\\]++)")
_TOKEN_AS_USER = re.compile(r"(?=[a-z0-9-]*+[^a-z0-9-])[\w.~%-]{20,}|[0-9a-f]{32,}")  # and no container's name
_SECRET_NAME = re.compile(
    r"sig(nature)?$|token|secret|passw|^pwd?$|^pass$|credential|auth(?!or(?!iz))|(api|access|app|pair)[_-]?(key|id)"
    r"|jwt|hmac|^sas$|sess(ion)?[_-]?id|^policy$",
    re.IGNORECASE,
)
_NAME_OF_AN_ID = re.compile(r"(ids?|list|file|name|path|title|^v|^q)$", re.IGNORECASE)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{16,}")
_SEALED = "?sealed="


def has_password(location: str) -> bool:
    return any(":" in user for user in _AUTHORITY.findall(location))


def _without_users(text: str) -> str:
    return _AUTHORITY.sub(
        lambda found: "://…@" if ":" in found[1] or _TOKEN_AS_USER.fullmatch(found[1]) else found[0], text
    )


def redacted(text: str) -> str:
    """Return a path or a message without anything that may be a secret. An http(s) URL loses all of its query."""
    if "://" not in text:
        return text
    return without_secrets(_HTTP_URL.sub(_without_query, _without_users(text)))


def _without_query(found: re.Match[str]) -> str:
    start, mark, _ = found[0].partition("?")
    return f"{start}?…" if mark else start


def without_secrets(text: str) -> str:
    """Return a user's own value, in whose URLs only the secrets are replaced: watch?v=abc still names its video."""
    if "://" not in text:
        return text
    return _REST_OF_URL.sub(lambda url: _PARAMETER.sub(_public_parameter, url[0]), _without_users(text))


def _public_parameter(found: re.Match[str]) -> str:
    """A parameter is a secret by its name, or by a value that looks random and is not said to be an id."""
    name, value = found[1], unquote(found[2])
    looks_random = any(not word.isalpha() and not word.isdigit() for word in _LONG_WORD.findall(value))
    holds_another = "%" not in value and "://" in value and redacted(value) != value
    is_secret = _SECRET_NAME.search(name) or holds_another or (looks_random and not _NAME_OF_AN_ID.search(name))
    return f"{name}=…" if is_secret else found[0]


def url_key() -> bytes:
    """Return the key that seals URLs. It lies in the user's cache, so no copy of a dataset's folder has it."""
    path = Path(user_cache(), "url-key")
    with suppress(OSError):
        if len(key := path.read_bytes()) == 64:
            return key
    key = os.urandom(64)
    with suppress(OSError):  # Without it, the next build only fetches the files again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(key)
    return key


def sealed(location: str, key: bytes | None) -> str:
    """Return the location of a row's media as work files may hold it. Only `key` gives its query back."""
    if "://" not in location:
        return location
    start, mark, query = location.partition("?")
    if not (key and mark and _HTTP_URL.match(location)):
        return redacted(location) if _HTTP_URL.match(location) else without_secrets(location)
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # It gives one query the same text each time.

    cipher = AESSIV(key).encrypt(f"?{query}".encode(errors="surrogatepass"), None)
    return _without_users(start) + _SEALED + base64.urlsafe_b64encode(cipher).decode()


_key: bytes | None = None


def unseal_with(key: bytes | None) -> None:
    """Give this process the key of the build that it works for."""
    global _key
    _key = key


def unsealed(url: str) -> str:
    start, mark, cipher = url.partition(_SEALED)
    if not mark or _key is None:
        return url
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    return start + AESSIV(_key).decrypt(base64.urlsafe_b64decode(cipher), None).decode(errors="surrogatepass")
