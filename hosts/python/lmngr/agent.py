"""One-sided transfers of blocks between processes."""
from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

from . import _native
from ._native import Notification, Transfer
from .errors import StateError

_agents: weakref.WeakSet[Agent] = weakref.WeakSet()


class Agent(_native.Agent):
    """This process's presence on its networks. It makes regions that peers reach, and reaches theirs."""

    def __init__(self, *, timeout: float | None = None) -> None:
        """A transfer fails when its peer has been silent for `timeout` seconds: by default LMNGR_TIMEOUT, or 30."""
        self._create(timeout)
        self._lock = threading.RLock()  # guards the two below
        self._callbacks: dict[int, tuple[Transfer, list[Callable[[Transfer], object]]]] = {}  # by the transfer's id
        self._has_thread = False
        _agents.add(self)

    async def notifications_async(self) -> list[Notification]:
        """Waits for at least one notification without blocking the event loop. Cancelling it loses none."""
        import asyncio

        loop = asyncio.get_running_loop()
        while not (received := self.notifications()):
            readable = asyncio.Event()
            descriptor = os.dup(self.fileno())  # A loop takes one reader for each descriptor.
            try:
                loop.add_reader(descriptor, readable.set)
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        return received

    def _await(self, transfer: Transfer) -> Generator[Any, None, bool]:
        """Cancelling the task leaves the transfer going."""
        import asyncio

        if not transfer.done():
            loop, finished = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: Transfer) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(finished.set)

            self._add_done_callback(transfer, wake)
            yield from finished.wait().__await__()
        return transfer.wait()

    def _add_done_callback(self, transfer: Transfer, callback: Callable[[Transfer], object]) -> None:
        if transfer.done():
            callback(transfer)
            return
        with self._lock:
            self._callbacks.setdefault(id(transfer), (transfer, []))[1].append(callback)
            with contextlib.suppress(StateError):  # The thread sees that the agent is closed.
                transfer._report()
            if not self._has_thread:
                threading.Thread(target=self._run_callbacks, name="lmngr-callbacks", daemon=True).start()
                self._has_thread = True

    def _run_callbacks(self) -> None:
        """Ends when it has been idle for a moment, so that it does not keep the agent alive."""
        while self._run_next_callbacks():
            pass

    def _run_next_callbacks(self) -> bool:
        try:
            tag = self._completion()
        except StateError:
            with self._lock:
                tag = next(iter(self._callbacks), 0)
                doomed = self._callbacks.get(tag)
            if doomed:
                doomed[0].cancel()
        with self._lock:
            if not tag and not self._callbacks:
                self._has_thread = False
                return False
            if tag not in self._callbacks or not self._callbacks[tag][0].done():
                return True
            transfer, callbacks = self._callbacks.pop(tag)
        for callback in callbacks:
            try:
                callback(transfer)
            except Exception:
                sys.excepthook(*sys.exc_info())
        return True


@atexit.register
def _close_agents() -> None:
    """Keeps peers and the agents' threads out of buffers that the interpreter is about to free."""
    for agent in list(_agents):
        agent.close()
