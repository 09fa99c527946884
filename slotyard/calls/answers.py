"""Settles a future from what the cluster says of its call."""

import pickle
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool

from slotyard.calls.future import CallFuture
from slotyard.errors import CallFailed, SlotyardError, with_keywords
from slotyard.states import Reason
from slotyard.wire.v1 import calls_pb2 as pb


class BrokenExecutor(BrokenProcessPool, SlotyardError):
    """The Executor can run no more calls. Code written for a process pool catches it unchanged."""


def settle_value(future: CallFuture[object], value: bytes | bytearray) -> None:
    try:
        result = pickle.loads(value)
    except BaseException as error:
        error.add_note("The call returned, but its result could not be unpickled here.")
        future.set_exception(error)
    else:
        future.set_result(result)


def settle_detailed(
    future: CallFuture[object], value: bytes, detail: pb.OutcomeDetail, fetch: Callable[[str], bytearray]
) -> BrokenExecutor | None:
    """Returns the error that breaks the Executor, if the call found that its initializer had raised."""
    if detail.reason == Reason.CANCELED and detail.unstarted and not future.running():
        future.settle_cancelled()
        return None
    try:
        pickled = fetch(detail.blob) if detail.blob else value
    except SlotyardError as error:
        error.add_note("The call ended, but its result could not be fetched.")
        future.set_exception(error)
        return None
    if not detail.reason:
        settle_value(future, pickled)
        return None
    failure = _exception(pickled, detail)
    # A runner that could not start at all has claimed no call.
    if detail.reason != Reason.LAUNCH_FAILED or detail.unstarted:
        future.set_exception(failure)
        return None
    broken = BrokenExecutor(f"{detail.message}, so the Executor is not usable any more")
    broken.__cause__ = failure
    future.set_exception(broken)
    return broken


def _exception(pickled: bytes | bytearray, detail: pb.OutcomeDetail) -> BaseException:
    message = with_keywords(detail.message) if detail.reason == Reason.OUT_OF_MEMORY else detail.message
    stand_in = CallFailed(message, detail.reason)
    if pickled:
        try:
            if isinstance(error := pickle.loads(pickled), BaseException):
                return error
        except BaseException as cause:
            stand_in.add_note(f"The exception could not be unpickled here: {cause!r}")
    elif detail.reason == Reason.EXCEPTION and detail.stderr:
        stand_in.add_note("The exception could not be pickled on its node.")
    if detail.stderr:
        stand_in.add_note(detail.stderr.rstrip())
    return stand_in
