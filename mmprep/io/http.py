"""Media is fetched over http(s) within limits, and never from a cloud's metadata service: rows may be a stranger's.

The HTTP client is imported on first use: every worker loads this module as it starts, and few builds download.
"""

from __future__ import annotations

import errno
import ipaddress
import math
import os
import socket
import string
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urljoin

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.locations import HTTP, storage_errors
from mmprep.io.secrets import unsealed
from mmprep.io.signatures import COARSE_TICK_SECONDS
from mmprep.io.types import Download

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, ProxyManager
    from urllib3.util import Url

_BLOCK_BYTES = 1 << 20
_MAX_REDIRECTS = 10
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Most clouds use a link-local address. These are the others.
_METADATA_SERVICES = tuple(
    map(
        ipaddress.ip_network,
        (
            "100.100.100.200",  # Alibaba Cloud
            "100.96.0.96",  # Volcengine
            "168.63.129.16",  # Azure's WireServer
            "192.0.0.192",  # Oracle Cloud
            "fd00:ec2::/32",  # AWS, also for the credentials of pods
            "fd20:ce::254",  # Google Cloud
            "fd00:c1::a9fe:a9fe",  # Oracle Cloud
            "fd00:a9fe:a9fe::1",  # Akamai
            "fd00:42::42",  # Scaleway
        ),
    )
)
# The caller retries, and each redirect must pass the guards. The body is streamed, and kept as it was sent.
_ONE_REQUEST: dict[str, Any] = {"retries": False, "redirect": False, "preload_content": False, "decode_content": False}


class _StatusError(Exception):
    """The server's last answer is not the file. `storage_errors` tells by `status` whether a retry may help."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def describe(url: str, download: Download) -> tuple[int | None, str, float]:
    """Return the stated size, what changes with the content, and for how long it may not; see `MediaFile`.

    A signed URL is good for GET only, so no HEAD is sent.
    """
    with _get(url, deadline=time.monotonic() + download.timeout_seconds) as response:
        size = response.length_remaining
        version = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
        is_fresh = _is_fresh(response.headers.get("Last-Modified"), response.headers.get("Date"))
    _check_size(size or 0, download)
    if not version or (is_fresh and size is None):  # A file of no stated size is fetched at once, with no wait.
        return size, version, math.inf
    return size, version, COARSE_TICK_SECONDS if is_fresh else 0.0


def _is_fresh(modified: str | None, now: str | None) -> bool:
    """Say whether a file may still change within the second of its time, which many an ETag is also made of."""
    from email.utils import parsedate_to_datetime

    try:
        age = parsedate_to_datetime(now or "") - parsedate_to_datetime(modified or "")
    except (TypeError, ValueError):
        return modified is not None
    return age.total_seconds() < COARSE_TICK_SECONDS


def fetch(url: str, download: Download, target: IO[bytes]) -> None:
    """Write the file to `target`. The time-out is for all of it, so a trickle cannot hold a worker."""
    deadline = time.monotonic() + download.timeout_seconds
    with _get(url, deadline=deadline) as response:
        while target.tell() <= download.max_bytes and (block := response.read1(_BLOCK_BYTES)):
            target.write(block)
            _seconds_left(deadline)
    _check_size(target.tell(), download)


def may_be_metadata_service(address: str) -> bool:
    """Return whether an IP address is one where a cloud hands out a machine's credentials."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(parsed, ipaddress.IPv6Address) and (parsed.ipv4_mapped or parsed in _NAT64):
        parsed = ipaddress.IPv4Address(parsed.packed[-4:])
    return parsed.is_link_local or any(parsed in network for network in _METADATA_SERVICES)


def _check_size(size: int, download: Download) -> None:
    if size > download.max_bytes:
        raise RowError(
            Reason.DOWNLOAD_TOO_LARGE, f"it is over {download.max_bytes:,} bytes. Raise decode.http_max_bytes."
        )


def _seconds_left(deadline: float) -> float:
    """Return the time until `deadline`, or raise `TimeoutError` if there is none."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds


@contextmanager
def _get(url: str, *, deadline: float) -> Iterator[BaseHTTPResponse]:
    """Follow redirects, and yield the successful response with its body unread.

    An error, here or in the block, becomes an `OSError` whose text holds no secret of the URL.
    """
    from urllib3.util import parse_url

    with storage_errors(url), _network_errors():
        url = unsealed(url)
        for _ in range(1 + _MAX_REDIRECTS):
            with _request(parse_url(url), deadline) as response:
                if 200 <= response.status < 300:
                    yield response
                    return
                location = response.get_redirect_location()
            if not location:
                break
            # A header arrives as Latin-1, so this escapes the very bytes that the server sent.
            url = urljoin(url, quote(location, safe=string.punctuation, encoding="latin-1"))
            if parse_url(url).scheme not in HTTP:
                break
        raise _StatusError(response.status)


@contextmanager
def _request(url: Url, deadline: float) -> Iterator[BaseHTTPResponse]:
    """Send one GET, through the environment's proxy if it has one for `url`."""
    from urllib.request import getproxies, proxy_bypass

    if url.scheme not in HTTP or not url.host:
        raise ValueError("not an http(s) URL")
    headers = {"Host": str(url.netloc), "User-Agent": "mmprep"}
    proxy = getproxies().get(url.scheme)
    with ExitStack() as stack:
        if proxy and not proxy_bypass(str(url.netloc)):
            # The proxy makes the connection, and may know names that we do not. We refuse what we can see from here.
            with suppress(socket.gaierror):
                _allowed_addresses(url)
            manager = stack.enter_context(_proxy_manager(proxy))
            target = url._replace(auth=None, fragment=None).url
            response = manager.urlopen("GET", target, headers=headers, timeout=_seconds_left(deadline), **_ONE_REQUEST)
        else:
            response = _request_directly(url, headers, deadline, stack)
        with response:
            yield response


def _request_directly(url: Url, headers: dict[str, str], deadline: float, stack: ExitStack) -> BaseHTTPResponse:
    """Ask the first of the host's addresses that takes a connection. `stack` closes that connection."""
    import urllib3

    addresses = _allowed_addresses(url)
    for tried, (address, port) in enumerate(addresses, 1):
        # The client is given the checked address, not the name: a second look-up could get another answer.
        if url.scheme == "https":
            pool: urllib3.HTTPConnectionPool = urllib3.HTTPSConnectionPool(address, port, server_hostname=_name(url))
        else:
            pool = urllib3.HTTPConnectionPool(address, port)
        stack.enter_context(pool)
        # An address that never answers must leave time for the others.
        seconds = _seconds_left(deadline)
        timeout = urllib3.Timeout(connect=seconds / (len(addresses) - tried + 1), read=seconds)
        try:
            return pool.urlopen("GET", url.request_uri, headers=headers, timeout=timeout, **_ONE_REQUEST)
        except (urllib3.exceptions.NewConnectionError, urllib3.exceptions.ConnectTimeoutError):
            if tried == len(addresses):
                raise
    raise socket.gaierror


def _name(url: Url) -> str:
    """Return the host's name or address, without the brackets that a URL puts around IPv6."""
    return str(url.host).strip("[]")


def _allowed_addresses(url: Url) -> list[tuple[str, int]]:
    """Look the host up, and return its addresses and ports. Raise `PermissionError` if any is refused."""
    port = url.port or (443 if url.scheme == "https" else 80)
    entries = socket.getaddrinfo(_name(url), port, type=socket.SOCK_STREAM)
    addresses = [(str(place[0]), int(place[1])) for *_, place in entries]
    if any(may_be_metadata_service(address) for address, _ in addresses):
        raise PermissionError
    return addresses


def _proxy_manager(proxy: str) -> ProxyManager:
    import urllib3

    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=unquote(url.auth) if url.auth else None)
    return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=headers)


@contextmanager
def _network_errors() -> Iterator[None]:
    """Mark as transient a connection that could not be made, timed out, or was dropped."""
    from http.client import HTTPException, IncompleteRead

    from urllib3 import exceptions

    dropped = OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
    try:
        yield
    except (socket.gaierror, exceptions.NewConnectionError, exceptions.ProxyError, exceptions.SSLError) as error:
        raise dropped from error
    except exceptions.TimeoutError as error:
        raise TimeoutError from error
    except exceptions.ProtocolError as error:
        cause = error.args[-1]
        if isinstance(cause, HTTPException) and not isinstance(cause, IncompleteRead | ConnectionError):
            raise cause from None  # The server does not speak HTTP, and a retry would not change that.
        raise dropped from error
