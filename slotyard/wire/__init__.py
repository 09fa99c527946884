"""The wire contract and the means to speak it: generated code, channels and access files. Internal."""

from typing import Final

PROTOCOL: Final = 1
"""The version of the internal services, Calls and TaskManagers. Both ends must have the same."""
