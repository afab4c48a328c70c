import os

import pytest

from mmprep.io import secrets
from mmprep.io.secrets import redacted, sealed, unsealed, without_secrets

SECRET = "9f2Kx7Qw"


@pytest.mark.parametrize(
    "url",
    [
        f"https://bob:{SECRET}@example.org/a.png",
        f"ftp://bob:p@{SECRET}@example.org/a",
        f"https://ghp_{SECRET}{SECRET}aa@example.org/repository",
        f"https://b.example/a.png?X-Amz-Algorithm=AWS4&X-Amz-Signature={SECRET}&x=1",
        f"https://b.example/a.png?sv=2024&amp;sig={SECRET}%3D",
        f"az://box/a.png?sv=2024&sig={SECRET}",
        f"postgresql://db.example/x?password={SECRET}",
        f"https://cdn.example/a.png?ex=65f1&hm={SECRET}{SECRET}",
        f"https://example.org/done#access_token={SECRET}",
        f"HTTPS://example.org/a?apiKey={SECRET}",
        f"https://proxy.example/?url=https%3A%2F%2Fb.example%2Fa%3Fsig%3D{SECRET}",
    ],
)
def test_a_secret_is_left_out_and_the_text_around_it_stays(url):
    for remove in (redacted, without_secrets):
        text = remove(f'{{"a": "see {url} now", "b": 1}}')
        assert SECRET not in text and text.startswith('{"a": "see ') and text.endswith(' now", "b": 1}')
        assert remove(text) == text


@pytest.mark.parametrize(
    "url",
    [
        "https://video.example/watch?v=dQw4w9WgXcQ&t=42&list=PLrAXtmErZgOeiKm4sgNOknGvNjby9efdf",
        "https://drive.example/uc?id=1A2b3C4d5E6f7G8h9I0jKlMnOpQrStUvW&export=download",
        "https://wiki.example/index.php?title=List_of_episodes_in_2019&author=Smith&key=images/1.jpg",
        "https://example.org:8080?mail=bob@example.org",
        "https://social.example/@bob/1",
        "abfss://a-container-with-a-long-name@account.dfs.core.windows.net/a.png",
    ],
)
def test_a_url_without_a_secret_stays_in_a_field(url):
    assert without_secrets(url) == url


def test_only_its_key_gives_a_query_back(monkeypatch):
    key, url = os.urandom(64), f"https://example.org/a.png?odd{SECRET}&é"
    assert SECRET not in sealed(url, key) and sealed(url, key) == sealed(url, key) != sealed(url, os.urandom(64))
    assert redacted(sealed(url, key)) == sealed(url, None) == "https://example.org/a.png?…"
    monkeypatch.setattr(secrets, "_key", key)
    assert unsealed(sealed(url, key)) == url
