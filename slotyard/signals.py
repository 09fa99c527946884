"""Reads and prints the names of signals."""

import signal

from slotyard.errors import InvalidRequest


def parse_signal(value: str | int, option: str) -> signal.Signals:
    """A signal, from "TERM", "SIGTERM" or its number."""
    text = str(value).strip().upper()
    try:
        return (
            signal.Signals(int(text))
            if text.isdecimal()
            else signal.Signals["SIG" + text.removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise InvalidRequest(f"{option}: {value!r} is not a signal, such as TERM, INT or USR1") from None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
