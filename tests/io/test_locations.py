"""Storage clients' errors and names. Nothing here makes a request."""

import errno

import fsspec
import pytest

from mmprep.errors import UsageError
from mmprep.io import locations

AZURE = "abfss://box@mine.dfs.core.windows.net"


def number_of(error, cause=None):
    with pytest.raises(OSError) as raised, locations.storage_errors("s3://a/b"):
        raise error from cause
    assert "secret" not in str(raised.value)
    return raised.value.errno


@pytest.mark.parametrize("bug", [AttributeError, TypeError, KeyError, NameError, AssertionError, RuntimeError])
def test_a_bug_is_no_storage_error(bug):
    with pytest.raises(bug), locations.storage_errors("s3://a/b"):
        raise bug("ours")


STATUSES = [(503, errno.EAGAIN), (429, errno.EAGAIN), (403, errno.EACCES), (404, errno.ENOENT), (412, errno.EEXIST)]


@pytest.mark.parametrize(("status", "number"), STATUSES)
def test_azures_statuses(status, number):
    error = type("HttpResponseError", (Exception,), {"status_code": status})("secret")
    assert number_of(error) == number_of(RuntimeError("Failed to upload block"), error) == number


def test_gcsfs_tells_of_a_refusal_in_words():
    assert number_of(OSError("Forbidden: b/o\nsecret")) == errno.EACCES


@pytest.mark.parametrize(("status", "number"), [*STATUSES, (502, None)])
def test_the_real_clients_errors(status, number):
    azure, gcsfs = pytest.importorskip("azure.core.exceptions"), pytest.importorskip("gcsfs.retry")
    error = azure.HttpResponseError("secret")
    error.status_code = status
    with pytest.raises(Exception) as raised:
        gcsfs.validate_response(status, b'{"error": {"message": "secret"}}', "b/o")
    assert {number_of(error), number_of(raised.value)} == ({number} if number else {errno.EAGAIN, errno.ECONNRESET})
    assert number_of(azure.ServiceResponseError("secret")) == errno.ECONNRESET
    assert number_of(azure.ClientAuthenticationError("secret")) == errno.EACCES


@pytest.fixture(autouse=True)
def fresh_clients():
    yield
    locations._filesystem.cache_clear()


def test_each_azure_account_has_its_own_client(monkeypatch):
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: dict)
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme, **options: options)
    assert locations.filesystem(f"{AZURE}/a")["account_name"] == "mine"
    assert locations.filesystem("abfss://box@other.blob.core.windows.net")["account_name"] == "other"
    assert "account_name" not in locations.filesystem("abfss://box/a@b")


def test_a_listing_keeps_the_account():
    assert locations.listed_location(f"{AZURE}/a/*.jsonl", "box/a/1.jsonl") == f"{AZURE}/a/1.jsonl"
    assert locations.listed_location("s3://box/a@b", "box/a@b/1.jsonl") == "s3://box/a@b/1.jsonl"


def test_the_real_azure_client_is_given_the_account(monkeypatch):
    pytest.importorskip("adlfs")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "other")
    storage = locations.filesystem(f"{AZURE}/a")
    assert storage.service_client.account_name == "mine"
    assert locations.listed_location(AZURE, storage._strip_protocol(f"{AZURE}/a/b")) == f"{AZURE}/a/b"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=other;AccountKey=a2V5")
    with pytest.raises(UsageError, match="CONNECTION_STRING is for other"):
        locations.filesystem("abfss://box@third.dfs.core.windows.net/a")


def test_a_hub_file_that_changes_and_keeps_its_size(monkeypatch):
    about = {"type": "file", "size": 5, "blob_id": "1" * 40, "lfs": None, "last_commit": None}
    monkeypatch.setattr("huggingface_hub.HfFileSystem.info", lambda self, path: about)
    before = locations.describe_object("hf://datasets/a/b/c.png")
    about["blob_id"] = "2" * 40
    assert locations.describe_object("hf://datasets/a/b/c.png") != before
