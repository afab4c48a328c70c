"""A real S3-protocol server, behind a proxy that counts requests, delays them and injects faults."""

import http.client
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import s3fs

from mmprep.io import locations
from tests.support.cluster import free_port
from tests.support.processes import wait_for

SECRET = "very-secret-key-0123"


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        status, headers, data = fault, [("Content-Length", "0")], b""
        if fault == "drop":
            self.close_connection = True
            return
        if fault is None and self.path in self.server.held and "Range" in self.headers:
            status, headers, data = self.range_of(self.server.held[self.path])
        elif fault is None:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            dropped = ("Expect", "Range") if self.server.ignores_ranges else ("Expect",)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k not in dropped})
            response = upstream.getresponse()
            status, headers, data = response.status, response.getheaders(), response.read()
            if self.command == "GET" and status < 300 and (changed := self.server.tamper(self.path, data)) != data:
                headers = [(name, value) for name, value in headers if name.lower() in ("content-range", "etag")]
                headers, data = [*headers, ("Content-Length", str(len(changed)))], changed
        time.sleep(self.server.delay_seconds)
        self.server.log.append((self.command, self.path, len(data)))
        self.send_response_only(status)
        for name, value in headers:
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def range_of(self, whole):
        """moto copies all of an object for each range of it, which a benchmark must not time."""
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = memoryview(whole)[first : last + 1]
        span = f"bytes {first}-{first + len(data) - 1}/{len(whole)}"
        return 206, [("Content-Length", str(len(data))), ("Content-Range", span)], data

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # The loader opens many connections at once.


@contextmanager
def s3_server(folder):
    """Yield the proxy, with the bucket `data`. Meanwhile the environment points to it."""
    proxy = _Server(("127.0.0.1", 0), Proxy)
    proxy.upstream, proxy.log, proxy.fault, proxy.delay_seconds = free_port(), [], lambda *_: None, 0
    proxy.tamper, proxy.ignores_ranges, proxy.machine = lambda _, data: data, False, folder / "machine"
    proxy.machine.mkdir()  # It holds the caches and the scratch files of the clients.
    proxy.held = {}  # objects by their path, whose ranges the proxy serves itself
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    command = [Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", str(proxy.upstream)]
    log = folder / "log"
    with (
        open(log, "w") as file,
        subprocess.Popen(command, stdout=file, stderr=file) as moto,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "XDG_CACHE_HOME": str(proxy.machine),
            "TMPDIR": str(proxy.machine),
        }.items():
            patch.setenv(name, value)
        try:
            wait_for(lambda: "Running on" in log.read_text())
            # A test process may come back to this module, with clients that still point to the last server.
            locations._filesystem.cache_clear()
            s3fs.S3FileSystem.clear_instance_cache()
            proxy.storage = locations.filesystem("s3://")
            proxy.storage.mkdir("data")
            yield proxy
        finally:
            moto.kill()
            proxy.shutdown()
