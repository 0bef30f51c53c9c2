"""The handles that operations return, and the thread that completes their futures."""
from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import NamedTuple, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.futures import Future

from .. import errors
from .._native import Request
from ..team import Team
from .tensors import Staged, copy_back


def _is_backward_pass(caller: FrameType | None) -> bool:
    """Whether the call comes straight from C++ under autograd's engine, as DDP's do, and not from a user's hook."""
    return caller is not None and caller.f_code.co_name == "_engine_run_backward"


class Limit(NamedTuple):
    """How long a wait may last, besides the team's own timeout."""

    team: Team
    seconds: float
    purpose: str

    def enforce(self) -> NoReturn:
        reason = f"rank {self.team.rank} has waited {self.seconds} s {self.purpose}"
        self.team.abort(reason)
        raise errors.TimeoutError(f"{reason}; raise the timeout if that is normal")


class Work(dist.Work):
    """Collectives that were started together."""

    limit: Limit | None = None
    _future: Future[list[Tensor]] | None = None

    def __init__(self, completer: Completer, requests: Sequence[Request], outputs: Sequence[Tensor], staged: Staged,
                 earlier: Sequence[Work] = ()) -> None:
        dist.Work.__init__(self)
        self._completer = completer
        self._requests = requests
        self._outputs = outputs
        self._staged = staged
        self._earlier = earlier

    def finish(self, seconds: float | None = None, passive: bool = False) -> bool:
        """Returns whether the outputs were ready in time, and raises if the operation failed."""
        limit = self.limit if seconds is None else None
        for request in self._requests:
            if not request.wait(limit.seconds if limit else seconds, passive=passive):
                return limit.enforce() if limit else False
        for work in self._earlier:
            work.finish()
        if self._staged:
            with self._completer.copying:
                copy_back(self._staged)
                self._staged = []
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self.finish(seconds):
            raise errors.TimeoutError(f"the operation has not finished after {seconds} s; it goes on, so wait again")
        return True

    def is_completed(self) -> bool:
        return self.exception() is not None or self.is_success()

    def is_success(self) -> bool:
        try:
            return self.finish(0)
        except errors.Error:
            return False

    def exception(self) -> errors.Error | None:
        try:
            self.finish(0)
        except errors.Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # Only an exception that a callback raises is an error to C++ code, such as DDP's, that awaits the future.
            trigger: Future[None] = Future()
            self._future = trigger.then(self._deliver)
            self._complete_later(trigger)
            if _is_backward_pass(sys._getframe().f_back):
                # DDP will sleep on the future when the pass ends. Waiting first moves the data and hears Ctrl-C.
                Variable._execution_engine.queue_callback(self.wait)  # type: ignore[arg-type]
        return self._future

    def _deliver(self, _trigger: Future[None]) -> list[Tensor]:
        return self.result()

    def _complete_later(self, trigger: Future[None]) -> None:
        self._completer.submit(self, trigger)

    def complete(self, trigger: Future[None] | None, passive: bool) -> None:
        try:
            self.finish(passive=passive)
        except RuntimeError:
            pass  # The future raises it again, as does every wait.
        if trigger is not None:
            trigger.set_result(None)


class Message(Work):
    """A send or a receive. The group's timeout runs only while somebody waits for it."""

    def _source_rank(self) -> int:
        return self._requests[0].envelope[0]

    source_rank = _source_rank

    def _complete_later(self, trigger: Future[None]) -> None:
        self._completer.submit_alone(self, trigger)


class Completer:
    """Finishes a group's collectives for callers that do not wait themselves.

    Its thread starts on first use and sleeps while the library's progress thread moves the data. Futures' callbacks
    run on it, and so may start and await further collectives, which the progress thread's own could not.
    """

    def __init__(self) -> None:
        #: Held while a work's staged outputs are copied, so that no waiter returns before they are there.
        self.copying = threading.Lock()
        #: Unfinished works with outputs to copy back, which a barrier also waits for.
        self.staging: set[Work] = set()
        self._queue: queue.SimpleQueue[tuple[Work, Future[None] | None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="lmngr-futures", daemon=True)
        self._loners: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._is_stopped = False

    def submit(self, work: Work, trigger: Future[None] | None) -> None:
        # A callback that waits for this future would be waiting for its own thread.
        if self._is_stopped or threading.current_thread() is self._thread:
            work.complete(trigger, passive=False)
            return
        if trigger is None:
            self.staging.add(work)
        self._queue.put((work, trigger))
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def submit_alone(self, work: Work, trigger: Future[None]) -> None:
        """For a message, since messages finish in any order."""
        thread = threading.Thread(target=work.complete, args=(trigger, False), name="lmngr-message", daemon=True)
        with self._starting:
            thread.start()
            self._loners = [other for other in self._loners if other.is_alive()] + [thread]

    def stop(self) -> None:
        """Call it once the team is closed."""
        self._is_stopped = True
        self._queue.put(None)
        for thread in [self._thread, *self._loners]:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while item := self._queue.get():
            item[0].complete(item[1], passive=True)
            self.staging.discard(item[0])
            del item
