"""Media over http(s), fetched once into the build's scratch folder. The manifest may be a stranger's."""

import http.client
import ipaddress
import os
import socket
import time
import urllib.request
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from mmprep.errors import RowError
from mmprep.locations import storage_errors
from mmprep.media.types import Download


class _NoLinkLocal(urllib.request.BaseHandler):
    """Link-local addresses are where clouds hand out a machine's credentials. This sees redirects too."""

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if not request.has_proxy():
            try:
                addresses = [entry[4][0] for entry in socket.getaddrinfo(urlsplit(request.full_url).hostname, None)]
            except socket.gaierror:
                addresses = []
            if any(ipaddress.ip_address(address).is_link_local for address in addresses):
                raise PermissionError
        return request

    https_request = http_request


def _get(url: str, download: Download) -> Any:
    opener = urllib.request.OpenerDirector()  # The default one would follow a redirect to ftp.
    for name in ("Proxy", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError", "Unknown"):
        opener.add_handler(getattr(urllib.request, f"{name}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    opener.add_handler(_NoLinkLocal())
    request = urllib.request.Request(quote(url, safe="%/:?&=#+,;@[]~!$'()*"), headers={"User-Agent": "mmprep"})
    return opener.open(request, timeout=download.timeout_seconds)


def _check_size(size: int, download: Download) -> None:
    if size > download.max_bytes:
        raise RowError("download_too_large", f"it is over {download.max_bytes:,} bytes. Raise decode.http_max_bytes.")


def describe(url: str, download: Download) -> tuple[int | None, str]:
    """Return the stated size, and what changes with the content. A signed URL is good for GET only, so no HEAD."""
    with storage_errors(url), _get(url, download) as response:
        size, mark = response.length, response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
    _check_size(size or 0, download)
    return size, mark


def fetch(url: str, download: Download) -> str:
    """Return the path of the downloaded file. The time-out is for all of it, so a trickle cannot hold a worker."""
    if os.path.exists(download.path):
        return download.path
    partial, deadline = Path(f"{download.path}.{uuid.uuid4().hex}"), time.monotonic() + download.timeout_seconds
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with storage_errors(url), _get(url, download) as response, open(partial, "wb") as file:
            while file.tell() <= download.max_bytes and (block := response.read1(1 << 20)):
                file.write(block)
                if time.monotonic() > deadline:
                    raise TimeoutError
            if response.length and file.tell() <= download.max_bytes:
                raise http.client.IncompleteRead(b"")
        _check_size(partial.stat().st_size, download)
        partial.replace(download.path)
    finally:
        partial.unlink(missing_ok=True)
    return download.path
