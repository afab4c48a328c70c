import threading
import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row


class Site(SimpleHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0][1:]
        self.server.asked[name] += 1
        if name == "busy.png" and self.server.asked[name] < 3:
            self.send_error(503)
        elif name == "forbidden":
            self.send_error(403)
        elif name in ("endless", "trickle", "to-a-file"):
            self.send_response(302 if name == "to-a-file" else 200)
            self.send_header("Location", f"file://{self.directory}/a.png")
            self.end_headers()
            for _ in range(100 * (name != "to-a-file")):
                self.wfile.write(bytes(1 if name == "trickle" else 50_000))
                time.sleep(0.1 * (name == "trickle"))
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path):
    for name in ("a.png", "busy.png"):
        scene(64, 64).save(tmp_path / name)
    write_video(tmp_path / "a b.mp4")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=tmp_path)) as server:
        server.asked, server.url, server.handle_error = (
            Counter(),
            f"http://127.0.0.1:{server.server_port}",
            lambda *_: None,
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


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
    published = [build.out / "dataset.json", *build.out.glob("index/*")]
    assert not any(b"hush" in path.read_bytes() for path in published) and "hush" not in str(build.last)
