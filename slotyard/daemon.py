"""What every daemon process does alike: its logs, its event loop, and how it is told to stop."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Final

import structlog
import uvloop

from slotyard.processes import PARENT_VARIABLE

_COLLECT_SECONDS: Final = 10.0
_COLLECT_SHARE: Final = 0.002
_FEW_OBJECTS: Final = 1000
_LAST_SECONDS: Final = 1.0


def run_daemon(main: Callable[[asyncio.Event], Coroutine[None, None, None]], debug: bool) -> None:
    """Runs `main` with an event that SIGTERM and SIGINT set, as does the end of a LocalCluster's owner."""
    _configure_logs(debug)
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    # Tasks in flight are many small objects with no cycles, which frequent collections only rescan.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(_supervise(main))


async def _supervise(main: Callable[[asyncio.Event], Coroutine[None, None, None]]) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(_report)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    parent = os.environ.pop(PARENT_VARIABLE, None)
    watcher = asyncio.create_task(_stop_with_parent(int(parent), stop)) if parent else None
    collector = asyncio.create_task(_collect_cycles(_COLLECT_SECONDS))
    try:
        await main(stop)
    finally:
        collector.cancel()
        if watcher:
            watcher.cancel()
        # A gRPC server stops before its calls have wound up, and may print a traceback if they are cut off.
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=_LAST_SECONDS)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if _is_cancelled_dial(context.get("exception")):
        structlog.get_logger().debug("dial_cancelled", cause=context["message"])
    else:
        loop.default_exception_handler(context)


def _is_cancelled_dial(error: BaseException | None) -> bool:
    """Cancelled during a TLS handshake, uvloop closes the connection, and then trips over that itself."""
    origin = error.__traceback__.tb_frame.f_code.co_filename if error and error.__traceback__ else ""
    closed = isinstance(error, ConnectionResetError) or str(error).endswith("the handler is closed")
    return closed and origin.endswith("uvloop/sslproto.pyx")


async def _collect_cycles(seconds: float) -> None:
    """Ended jobs and gRPC calls are cycles, which the high thresholds would leave for minutes or days.

    An idle daemon collects nothing, and a large one so seldom that it costs a small share of its time.
    """
    took = 0.0
    while True:
        await asyncio.sleep(max(seconds, took / _COLLECT_SHARE))
        young, *older = gc.get_count()
        if young > _FEW_OBJECTS or any(older):
            started = time.thread_time()
            gc.collect()
            took = time.thread_time() - started


async def _stop_with_parent(parent: int, stop: asyncio.Event) -> None:
    while os.getppid() == parent:  # noqa: ASYNC110 (no portable event tells of a parent's end)
        await asyncio.sleep(1)
    stop.set()


async def first_to_end(*duties: Coroutine[None, None, object]) -> None:
    """Runs the duties until one of them ends, cancels the others, and raises its error if it failed."""
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _configure_logs(debug: bool) -> None:
    steps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    if sys.stderr.isatty():
        steps.append(structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback))
    else:
        steps += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=steps,
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if debug else logging.INFO),
        logger_factory=lambda *_: _Logger(),
    )


class _Logger:
    """A daemon outlasts a full disk under its log, and says how much is missing once it can."""

    _dropped = 0

    def write(self, line: str) -> None:
        gap = f'\n{{"event": "log_lines_dropped", "count": {_Logger._dropped}}}\n' if _Logger._dropped else ""
        data = f"{gap}{line}\n".encode(errors="backslashreplace")
        try:
            while data:
                data = data[os.write(2, data) :]
            _Logger._dropped = 0
        except OSError:
            _Logger._dropped += 1

    debug = info = warning = error = critical = write
