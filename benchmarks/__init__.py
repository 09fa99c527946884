"""Benchmarks that measure Slotyard and its peers side by side."""
