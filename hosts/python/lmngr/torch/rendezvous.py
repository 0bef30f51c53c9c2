"""An allgather through PyTorch's store, with which the ranks of a group first meet."""
from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store

from .. import errors

_FIRST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.05
_MOST_NAMED = 16


class Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, seconds: float) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.seconds = seconds
        self._rounds = 0
        self._session = self._open_session()

    def allgather(self, record: bytes, seconds: float | None = None) -> list[bytes]:
        self._rounds += 1
        keys = self._publish(f"{self._session}/{self._rounds}", record)
        self._await(lambda: keys, seconds or self.seconds)
        if self._rounds > 1:  # Every rank has read the round before this one.
            self.store.delete_key(f"lmngr/{self._session}/{self._rounds - 1}/{self.rank}")
        return self.store.multi_get(keys)

    def _open_session(self) -> str:
        """Agrees on a prefix for keys. A store that outlives a restart still has those of the earlier attempt.

        The prefix is a hash of a random word from each rank. A rank finds everybody's key under it only once all have
        read the same words, and one of those is its own, which is new.
        """
        words = self._publish("word", os.urandom(16))
        session = ""

        def keys_to_await() -> list[str]:
            nonlocal session
            if not self.store.check(words):
                return words
            session = hashlib.sha256(b"".join(self.store.multi_get(words))).hexdigest()[:32]
            return self._publish(session, b"")

        while self._await(keys_to_await, self.seconds) is words:
            pass
        return session

    def _publish(self, prefix: str, value: bytes) -> list[str]:
        """Sets this rank's key, and returns every rank's."""
        keys = [f"lmngr/{prefix}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], value)  # type: ignore[arg-type]
        return keys

    def _await(self, current_keys: Callable[[], list[str]], seconds: float) -> list[str]:
        """Polls, since the store's own wait is deaf to Ctrl-C and cannot say who is missing."""
        start = time.monotonic()
        while not self.store.check(keys := current_keys()):
            waited = time.monotonic() - start
            if waited > seconds and (missing := [rank for rank, key in enumerate(keys) if not self.store.check([key])]):
                named = ", ".join(map(str, missing[:_MOST_NAMED])) + " and more" * (len(missing) > _MOST_NAMED)
                raise errors.TimeoutError(f"rank {self.rank} of {self.size} has waited {waited:.1f} s for "
                                          f"rank{'s' * (len(missing) > 1)} {named} to make the same call; "
                                          "raise the timeout if that is normal")
            time.sleep(min(_FIRST_PAUSE + waited / 8, _LONGEST_PAUSE))
        return keys
