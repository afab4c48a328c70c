"""Against servers of the tests' own, on 127.0.0.1. Nothing here connects to a cloud's metadata service."""

import base64
import errno
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from mmprep.io import http
from mmprep.io.copies import LocalCopies
from mmprep.io.retry import is_transient
from mmprep.io.types import Download
from tests.support.marks import holders
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row

RAW_ANSWERS = {
    "silence": b"",
    "truncated": b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort",
    "truncated-chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n64\r\nshort",
    "no-last-chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n",
    "not-http": b"hush\r\n",
    "circle": b"HTTP/1.1 302 Found\r\nLocation: circle?token=hush\r\n\r\n",
    "to-nowhere": b"HTTP/1.1 302 Found\r\n\r\n",
    "to-an-accent": "HTTP/1.1 302 Found\r\nLocation: /é a.png\r\n\r\n".encode(),
}


class Site(SimpleHTTPRequestHandler):
    """Serves a folder, and misbehaves for some names. It also acts as a proxy for itself, whatever the host."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.path, name = url.path, url.path[1:]
        self.server.asked[name] += 1
        self.server.last_headers = self.headers
        if name == "busy.png" and self.server.asked[name] < 3:
            self.send_error(503)
        elif name == "forbidden":
            self.send_error(403)
        elif name == "status":
            self.send_error(int(url.query.partition("&")[0]))
        elif name in RAW_ANSWERS:
            self.wfile.write(RAW_ANSWERS[name])
        elif name == "stall":
            time.sleep(1)
        elif name == "redirect":
            self.server.before_redirect()
            self.send_response(307)
            self.send_header("Location", unquote(url.query))
            self.end_headers()
        elif name in ("endless", "trickle", "to-a-file"):
            self.send_response(302 if name == "to-a-file" else 200)
            self.send_header("Location", f"file://{self.directory}/a.png")
            self.end_headers()
            for _ in range(100 * (name != "to-a-file")):
                self.wfile.write(bytes(1 if name == "trickle" else 50_000))
                time.sleep(0.1 * (name == "trickle"))
        else:
            super().do_GET()

    def do_CONNECT(self):
        self.server.asked[f"CONNECT {self.path}"] += 1
        self.server.last_headers = self.headers
        self.send_error(502)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Site, directory=folder))
        self.url, self.asked, self.connections = f"http://127.0.0.1:{self.server_port}", Counter(), 0
        self.before_redirect = lambda: None

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass


@contextmanager
def serving(folder, tls=None):
    with Server(folder) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("a.png", "busy.png", "é a.png"):
        scene(64, 64).save(tmp_path / name)
    write_video(tmp_path / "a b.mp4")
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def fetch(tmp_path):
    """Return a function from a URL to its bytes, which also checks that no partial download is left."""

    def fetched(url, seconds=10):
        copies = LocalCopies(bytes(folder := tmp_path / "downloads"), 1 << 30)
        try:
            with copies.open_or_fetch(b"key", partial(http.fetch, url, Download(1 << 20, seconds))) as file:
                return file.read()
        finally:
            copies.remove(b"key")
            assert not list(folder.glob("??/*"))

    return fetched


@pytest.fixture
def picture(site, tmp_path):
    return (tmp_path / "a.png").read_bytes()


@pytest.fixture
def names(monkeypatch):
    """Stand in for DNS. Return a dict from a name to the ports on 127.0.0.1 that it has for one look-up only."""
    known, look_up = {}, socket.getaddrinfo

    def answer(host, port, *arguments, **options):
        if host != "127.0.0.1" and host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        ports = known.pop(host, [port])
        return [entry for each in ports for entry in look_up("127.0.0.1", each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    return known


@pytest.fixture
def refused(monkeypatch):
    """Return a set of addresses that the guard then takes for the link-local ones."""
    addresses = set()
    monkeypatch.setattr(http, "may_be_metadata_service", addresses.__contains__)
    return addresses


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_http_is_fetched_only_on_request(site, build, tmp_path):
    local = build([chat("a", "b"), image_row("a.png"), video_row("a b.mp4")], out=tmp_path / "local")
    rows = [chat("a", "b"), image_row(f"{site.url}/a.png"), video_row(f"{site.url}/a b.mp4")]
    assert reasons(build(rows)) == {2: "protocol_refused", 3: "protocol_refused"} and not site.asked
    assert build(None, allow_http=True).fingerprint == local.fingerprint
    assert max(site.asked.values()) == 2 and not list((build.out / "work/tmp").iterdir())
    assert build.summary(allow_http=True).media_decoded == 0


def test_limits_retries_and_secrets(site, build):
    names = ["busy.png?token=hush", "gone.png?token=hush", "forbidden", "endless", "trickle", "to-a-file"]
    rows = [*(image_row(f"{site.url}/{name}") for name in names), image_row(site.url.replace("//", "//me:hush@"))]
    settings = {"http_max_bytes": 200_000, "http_timeout_seconds": 0.4, "retry_delay_seconds": 0.01}
    dataset = build(rows, allow_http=True, **{f"decode__{key}": value for key, value in settings.items()})
    expected = [
        "media_missing",
        "media_io_error",
        "download_too_large",
        "media_io_error",
        "media_io_error",
        "bad_media_entry",
    ]
    assert list(reasons(dataset).values()) == expected and site.asked["gone.png"] == site.asked["forbidden"] == 1
    assert "timed out, after 3 attempts" in dataset.rejects["message"][3].as_py()
    assert not holders(build.out, b"hush") and "hush" not in str(build.last)


@pytest.mark.parametrize(
    ("name", "number", "transient"),
    [
        *((f"status?{status}&", errno.EAGAIN, True) for status in (408, 429, 500, 503)),
        *((f"status?{status}&", errno.ENOENT, False) for status in (404, 410)),
        *((f"status?{status}&", errno.EACCES, False) for status in (401, 403)),
        ("status?400&", errno.EINVAL, False),
        *(
            (f"{name}?", errno.ECONNRESET, True)
            for name in ("silence", "truncated", "truncated-chunk", "no-last-chunk")
        ),
        *((f"{name}?", errno.ETIMEDOUT, True) for name in ("stall", "trickle")),
        *((f"{name}?", errno.EINVAL, False) for name in ("not-http", "circle", "to-nowhere", "to-a-file")),
    ],
)
def test_a_failure_says_whether_to_retry_and_holds_no_secret(name, number, transient, site, fetch):
    with pytest.raises(OSError) as caught:
        fetch(f"{site.url}/{name}token=hush", seconds=0.4 if number == errno.ETIMEDOUT else 10)
    assert (caught.value.errno, is_transient(caught.value)) == (number, transient)
    assert "hush" not in str(caught.value)
    assert name == "circle?" or site.connections == 1


def test_a_host_that_cannot_be_reached_is_transient(site, fetch, names, closed_port):
    for url in (f"http://127.0.0.1:{closed_port}/a.png", "http://unknown.test/a.png"):
        with pytest.raises(OSError) as caught:
            fetch(url)
        assert is_transient(caught.value)


def test_redirects_are_followed_to_http_only(site, fetch, picture):
    assert fetch(f"{site.url}/redirect?{site.url}/a.png") == fetch(f"{site.url}/to-an-accent") == picture
    site.connections = 0
    with pytest.raises(OSError, match="HTTP 307"):
        fetch(f"{site.url}/redirect?ftp://127.0.0.1:{site.server_port}/a.png")
    assert site.connections == 1


def test_the_deadline_covers_redirects(site, fetch):
    site.before_redirect = lambda: time.sleep(0.2)
    with pytest.raises(TimeoutError):
        fetch(f"{site.url}{'/redirect?' * 4}/a.png", seconds=0.5)


def test_which_addresses_are_refused():
    inside = ["169.254.0.1", "169.254.255.255", "fe80::1", "fe80::1%lo", "::ffff:169.254.0.1", "::ffff:a9fe:1"]
    inside += ["100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"]
    inside += ["::ffff:100.100.100.200", "64:ff9b::a9fe:a9fe"]
    outside = ["127.0.0.1", "10.0.0.1", "169.253.255.255", "169.255.0.0", "::1", "::ffff:10.0.0.1", "2001:db8::1"]
    assert list(filter(http.may_be_metadata_service, inside + outside)) == inside


@pytest.mark.parametrize("host", ["127.0.0.1", "2130706433", "0x7f.1"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_refused_address_gets_no_connection_however_it_is_spelled(scheme, host, site, fetch, refused, picture):
    refused.add("127.0.0.1")
    url = f"{scheme}://{host}:{site.server_port}/a.png"
    with pytest.raises(PermissionError):
        fetch(url)
    with pytest.raises(PermissionError):
        http.describe(url, Download(1 << 20, 10))
    # The server takes connections in order, so it would have counted any earlier one before this.
    refused.clear()
    assert fetch(f"{site.url}/a.png") == picture and site.connections == 1


def test_a_redirect_to_a_refused_address_gets_no_connection(site, fetch, names, refused):
    names["other.test"] = [site.server_port]
    site.before_redirect = lambda: refused.add("127.0.0.1")
    with pytest.raises(PermissionError):
        fetch(f"{site.url}/redirect?http://other.test/a.png")
    assert site.connections == 1


def test_the_checked_addresses_are_tried_in_turn_with_no_second_look_up(site, fetch, names, picture, closed_port):
    names["media.test"] = [closed_port, site.server_port]
    assert fetch("http://media.test/a.png") == picture and site.last_headers["Host"] == "media.test"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make a certificate")
def test_a_certificate_must_be_trusted_and_for_the_urls_name(fetch, names, picture, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=media.test"
    command += " -addext subjectAltName=DNS:media.test,IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tmp_path, tls) as server:

        def fetch_from(name):
            names[name] = [server.server_port]
            return fetch(f"https://{name}/a.png")

        with pytest.raises(ConnectionError):
            fetch_from("media.test")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(ConnectionError):
            fetch_from("other.test")
        assert not server.asked
        assert fetch_from("media.test") == picture


def test_proxies_come_from_the_environment(site, fetch, names, refused, picture, monkeypatch):
    credentials = f"Basic {base64.b64encode(b'me:hush@').decode()}"
    monkeypatch.setenv("http_proxy", site.url.replace("//", "//me:hush%40@"))
    monkeypatch.setenv("https_proxy", site.url.replace("http://", "me:hush%40@"))
    assert fetch("http://only-the-proxy-knows.test/a.png") == picture
    assert site.last_headers["Proxy-Authorization"] == credentials

    with pytest.raises(ConnectionError) as caught:
        fetch("https://media.test/a.png")
    assert site.asked["CONNECT media.test:443"] == 1 and site.last_headers["Proxy-Authorization"] == credentials
    assert "hush" not in str(caught.value)

    monkeypatch.setenv("no_proxy", "media.test")
    names["media.test"] = [site.server_port]
    assert fetch("http://media.test/a.png") == picture and "Proxy-Authorization" not in site.last_headers

    refused.add("127.0.0.1")
    with pytest.raises(PermissionError):
        fetch(f"{site.url}/a.png")
    assert site.connections == 3
