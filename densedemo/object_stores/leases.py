"""Keeps a second job out of a place in an object store, which has no locks.

A job writes a small object of its own, and then lists the others'. Of two jobs that do so at once, at
least one sees the other, and steps back. The holder writes its object anew every few seconds. One that
is older than `SECONDS_TO_LAPSE` by the store's own clock was left by a job that has died.

Beside it the holder has a token, which it writes only once. Whoever removes a lapsed lease removes that
too, so a job that was only cut off learns of its loss even if the other job has come and gone.
"""

import atexit
import random
import re
import secrets
import threading
import time
from contextlib import suppress

from densedemo.errors import DenseDemoError
from densedemo.object_stores.paths import Entry, ObjectPath, StoreError

SECONDS_TO_LAPSE = 30.0
_RENEWALS_BEFORE_LAPSING = 15
_TOKEN = ".token"


class Lease:
    """A job's hold on a place. Making one waits for a dead job's lease to lapse, and refuses a live one.

    Args:
        marker: its objects have this path, followed by a dash and a random name.
        guarded, kind: what an error calls the place, such as its URL and "folder".
    """

    def __init__(self, marker: ObjectPath, guarded: object, kind: str) -> None:
        self._marker, self._guarded = marker, guarded
        self._period = SECONDS_TO_LAPSE / _RENEWALS_BEFORE_LAPSING
        self._is_lost = False
        self._renewing = threading.Lock()
        self._ended = threading.Event()
        seen: dict[ObjectPath, float] = {}
        while True:
            # Each try has a new name, so only the holder's object is ever seen with two times.
            self._own = marker.with_name(f"{marker.name}-{secrets.token_hex(8)}")
            self._renewed_at = self._write()
            if not (rivals := self._rivals()):
                break
            self._own.unlink()
            if any(seen.setdefault(each.path, each.modified) != each.modified for each in rivals):
                raise DenseDemoError(
                    f"another running job saves to {guarded}. End it, or name another {kind}."
                )
            time.sleep(self._period * random.SystemRandom().uniform(0.2, 0.6))
        self._token.write_bytes(b"No other job has taken over.\n")
        self._thread = threading.Thread(target=self._keep, name="densedemo-lease", daemon=True)
        self._thread.start()
        atexit.register(self.release)

    def confirm(self) -> None:
        """Renews the lease, and raises if another job has taken the place while this one was cut off."""
        with self._renewing:
            if not self._is_lost:
                began = self._write()
                # The wall clock also counts the time for which this machine was suspended.
                may_have_lapsed = time.time() - self._renewed_at > SECONDS_TO_LAPSE / 2
                if may_have_lapsed and (self._rivals() or not self._token.exists()):
                    self._is_lost = True
                    _remove(self._own)
                self._renewed_at = began
        if self._is_lost:
            raise DenseDemoError(
                f"another job has taken {self._guarded} over while this one could not reach it. Run "
                "only one of them."
            )

    def release(self) -> None:
        """Lets the next job in. If the store cannot be reached, the lease lapses by itself."""
        atexit.unregister(self.release)
        if not self._ended.is_set():
            self._ended.set()
            self._thread.join()
            with suppress(StoreError):
                _remove(self._own)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def _token(self) -> ObjectPath:
        return self._own.with_name(self._own.name + _TOKEN)

    def _keep(self) -> None:
        while not self._ended.wait(self._period):
            with suppress(DenseDemoError):  # The next `confirm` of the job itself reports it.
                self.confirm()

    def _write(self) -> float:
        """Writes this job's object, and returns the time just before."""
        began = time.time()
        with self._own.writer() as stream:
            stream.write(b"A running densedemo job writes here.\n")
        return began

    def _rivals(self) -> list[Entry]:
        """Returns the live leases of other jobs, and removes those that have lapsed."""
        entries = self._marker.parent.files()
        name = re.compile(rf"{re.escape(self._marker.name)}-[0-9a-f]+")
        leases = [each for each in entries if name.fullmatch(each.path.name)]
        now = max((each.modified for each in leases), default=0)
        rivals = []
        for lease in leases:
            if now - lease.modified > SECONDS_TO_LAPSE:
                _remove(lease.path)
            elif lease.path != self._own:
                rivals.append(lease)
        return rivals


def _remove(lease: ObjectPath) -> None:
    lease.with_name(lease.name + _TOKEN).unlink()
    lease.unlink()
