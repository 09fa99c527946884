"""The label that every TaskManager has."""

from typing import Final

HOSTNAME: Final = "kubernetes.io/hostname"
"""Its value is the node's name."""
