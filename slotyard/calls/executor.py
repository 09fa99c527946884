"""The Executor: `concurrent.futures` on a cluster."""

import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack
from itertools import islice
from typing import ParamSpec, TypeVar, Unpack, cast

from slotyard import limits, processes
from slotyard.calls.future import NO_CALLEE, CallFuture
from slotyard.calls.interpreter import describe_interpreter
from slotyard.calls.packing import Callee, Packer
from slotyard.calls.stream import CallStream
from slotyard.calls.table import Call
from slotyard.client import Client, Job, session_of
from slotyard.durations import parse_duration
from slotyard.errors import InvalidRequest, Refused
from slotyard.local_cluster import client_or_temporary
from slotyard.options import Duration, Options, add_submitter, spec_from
from slotyard.wire.checks import check_spec
from slotyard.wire.values import duration

_P = ParamSpec("_P")
_T = TypeVar("_T")

_open_streams: weakref.WeakKeyDictionary[CallStream, int] = weakref.WeakKeyDictionary()
"""Each with the id of the process that opened it."""


class Executor(futures.Executor):
    """Runs calls in the slots of a cluster, `max_workers` at once at most (by default, all it can get).

    With no `client` it finds the cluster as `Client()` does, and starts a temporary one if there is none.
    A slot that has been idle for `idle_timeout` is given back, and its process ends. The other keywords are
    the options of `slotyard submit`, and apply to each call. `job` is the Executor's job.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        client: Client | None = None,
        idle_timeout: Duration = 2,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(max_workers, str):
            raise TypeError("max_workers must be a number; to choose a cluster, pass client=Client(...)")
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if client is not None and not isinstance(client, Client):
            raise TypeError(f"client must be a Client, not {type(client).__name__}")
        if {"gang", "nodes"} & options.keys():
            raise InvalidRequest(
                "an Executor's calls start one by one, so it cannot be a gang; use a Command"
            )
        self._max_workers = max_workers or processes.usable_cpus()  # Dask and others read this from any pool.
        self._packer = Packer(initializer, tuple(initargs))
        spec = spec_from(options)
        vertex = spec.vertices[0]
        vertex.throttle = min(max_workers or 0, limits.AMOUNT)
        upload = add_submitter(spec, options)
        describe_interpreter(vertex, options)
        vertex.calls.idle_timeout.CopyFrom(duration(parse_duration(idle_timeout, "idle_timeout")))
        check_spec(spec)
        with ExitStack() as owned:
            if client is None:
                cpus = math.ceil(max_workers * (vertex.resources.cpus or 1)) if max_workers else 0
                client, temporary = owned.enter_context(
                    client_or_temporary(slots=max(cpus, processes.usable_cpus()))
                )
                spec.wait_for_nodes &= not temporary
            session = session_of(client)
            answer = session.submit(spec, upload)
            if answer.existing:
                raise Refused(
                    f"job {answer.id} already has the key {spec.key!r}, and an Executor cannot join it"
                )
            self.job = Job(session, answer.id)
            # The stream keeps the client, which may be all that keeps a LocalCluster.
            owned.callback(id, client)
            self._stream = CallStream(session, answer.id, self._packer.blobs, owned.pop_all().close)
        self._table, self._withdraw = self._stream.table, self._stream.withdraw
        _open_streams[self._stream] = os.getpid()
        weakref.finalize(self, self._table.close).atexit = False

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> futures.Future[_T]:
        """Schedules `fn(*args, **kwargs)`. An error in pickling goes to the future, like any other."""
        try:
            callee = self._packer.callee(fn)
        except Exception as error:
            return cast("futures.Future[_T]", self._failed(error))
        return cast("futures.Future[_T]", self._submit(callee, args, kwargs))

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[object],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """As in the standard library. Calls are batched by themselves, so `chunksize` changes nothing."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        later = self._submit_each(fn, zip(*iterables, strict=False))
        pending = deque(islice(later, buffersize))
        return cast("Iterator[_T]", self._results(pending, later, deadline))

    def kill(self, future: futures.Future[_T]) -> None:
        """Stops a call, running or not, with the Executor's signal and grace.

        A running call's future raises CallFailed, with the reason "canceled", once its process has ended.
        """
        if future.done():
            return
        if not isinstance(future, CallFuture) or not future.withdraws_through(self._withdraw):
            raise InvalidRequest("that future is not from this Executor")
        if not future.cancel():
            self._stream.kill(cast("Call", future))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._table.close()
        if cancel_futures:
            self._withdraw(list(self._table.unanswered.values()))
        if wait:
            _join(self._stream)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # Ctrl-C reaches a process pool's workers through the terminal. These have to be told.
        if kind is KeyboardInterrupt:
            self._stream.abandon()
        self.shutdown()

    def _submit(self, callee: Callee, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Call:
        try:
            future: Call = CallFuture(self._withdraw, *self._packer.call(callee, args, kwargs))
        except Exception as error:
            return self._failed(error)
        self._table.add(future)
        return future

    def _failed(self, error: Exception) -> Call:
        self._table.require_open()
        if not isinstance(error, InvalidRequest):
            error.add_note("The call was not sent, because it could not be pickled.")
        future: Call = CallFuture(self._withdraw, NO_CALLEE, b"")
        future.set_exception(error)
        return future

    def _submit_each(self, fn: Callable[..., object], calls: Iterable[tuple[object, ...]]) -> Iterator[Call]:
        try:
            callee = self._packer.callee_of_map(fn)
        except Exception as error:
            failed = self._failed(error)
            return (failed for _ in calls)
        return (self._submit(callee, args, {}) for args in calls)

    def _results(
        self, pending: deque[Call], later: Iterator[Call], deadline: float | None
    ) -> Iterator[object]:
        try:
            while pending:
                pending[0].exception(None if deadline is None else deadline - time.monotonic())
                if not self._table.closing:
                    pending.extend(islice(later, 1))
                yield pending.popleft().result()
            next(later, None)  # It raises if a shutdown has left some of the input unsubmitted.
        finally:
            self._withdraw(pending)


def _join(stream: CallStream) -> None:
    try:
        stream.join()
    except KeyboardInterrupt:
        stream.abandon()
        raise


def _finish_at_exit() -> None:
    """As in the standard library, a program does not end before its calls, unless it was interrupted."""
    for stream, owner in list(_open_streams.items()):
        if owner == os.getpid():
            stream.table.close()
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                stream.abandon()
            _join(stream)


# The hook that `concurrent.futures` uses: it runs before `atexit`, while threads still work.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
