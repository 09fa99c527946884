"""Reads a whole number from text that anyone may have written."""


def number_in(text: str) -> int | None:
    """None unless it is ASCII digits alone, and few enough to fit 64 bits. `int` takes far more."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else None
