"""Lets `python -m slotyard_cli` stand for `slotyard`."""

from slotyard_cli.main import main

main()
