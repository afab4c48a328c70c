"""A build holds a folder in object storage by a lease, which it renews. One that has lost it changes nothing there."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import msgspec

from mmprep.errors import FolderBusy

LEASE_FILE = "work/lease.json"
LEASE_SECONDS = 120
_TRUSTED_SECONDS = 1  # After this, a process reads the lease again before it writes or deletes.


class Store(Protocol):
    location: str

    def tag(self, name: str) -> str | None: ...

    def read(self, name: str) -> bytes: ...

    def replace(self, name: str, data: bytes, tag: str | None) -> None: ...

    def delete(self, name: str) -> None: ...


class _Stated(msgspec.Struct, frozen=True):
    holder: str  # stands for a machine, whose own builds hold each other off by a file lock
    until: float
    token: str = ""  # stands for one build


class Lease:
    """Each worker has a copy, and asks for itself."""

    def __init__(self, holder: str) -> None:
        self._holder, self._token, self._confirmed = holder, uuid.uuid4().hex, 0.0

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_confirmed": 0.0}  # Another machine has another clock.

    @contextmanager
    def held(self, store: Store) -> Iterator[None]:
        self._take(store)
        stop = threading.Event()

        def keep_renewing() -> None:
            with suppress(FolderBusy):
                while not stop.wait(LEASE_SECONDS / 6):
                    with suppress(OSError):
                        self._renew(store)

        (renewal := threading.Thread(target=keep_renewing, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            renewal.join(5)
            self._confirmed = 0
            with suppress(OSError, FolderBusy):
                store.delete(LEASE_FILE)

    def confirm(self, store: Store) -> None:
        """Raise `FolderBusy` unless the lease is still this build's, and will be for a while."""
        asked = time.time()  # Unlike the monotonic clock, this one runs while the machine sleeps.
        if 0 <= asked - self._confirmed < _TRUSTED_SECONDS:
            return
        stated = _stated(store)
        if stated is None or stated.token != self._token:
            raise self._lost(store)
        if stated.until - time.time() < LEASE_SECONDS / 3:
            self._renew(store)
        self._confirmed = asked

    def _take(self, store: Store) -> None:
        busy = FolderBusy(
            f"Another build holds {store.location}. If it has died, its lease ends within {LEASE_SECONDS} s."
        )
        tag, stated = store.tag(LEASE_FILE), _stated(store)
        if stated is not None and stated.holder != self._holder and stated.until > time.time():
            raise busy
        if not self._write(store, tag):
            raise busy

    def _renew(self, store: Store) -> None:
        tag, stated = store.tag(LEASE_FILE), _stated(store)
        if stated is None or stated.token != self._token or not self._write(store, tag):
            raise self._lost(store)

    def _write(self, store: Store, tag: str | None) -> bool:
        """Replace the lease that has this ETag, in one step. Return whether the lease is then ours."""
        try:
            data = msgspec.json.encode(_Stated(self._holder, time.time() + LEASE_SECONDS, self._token))
            store.replace(LEASE_FILE, data, tag)
        except FileExistsError:  # The other write may be our own: a retry's first attempt, or a worker's renewal.
            return (stated := _stated(store)) is not None and stated.token == self._token
        return True

    def _lost(self, store: Store) -> FolderBusy:
        return FolderBusy(
            f"Another build has taken {store.location}, since this one stalled for over {LEASE_SECONDS} s. "
            "This one has changed nothing since. Run it again once the other has ended."
        )


def _stated(store: Store) -> _Stated | None:
    try:
        return msgspec.json.decode(store.read(LEASE_FILE), type=_Stated)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
