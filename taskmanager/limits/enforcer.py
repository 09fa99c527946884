"""What a means of enforcement does for one slot."""

from typing import NamedTuple, Protocol

from taskmanager.keeper.messages import CgroupFiles


class Use(NamedTuple):
    held: int
    """Bytes that cannot be reclaimed: anonymous, shared and swapped memory, but no page cache."""
    mapped: int
    """Bytes of page cache that count as the processes' resident memory."""


class Enforcer(Protocol):
    """A limit of 0 is none. Methods may raise OSError."""

    @property
    def files(self) -> CgroupFiles: ...

    @property
    def by_kernel(self) -> bool:
        """The kernel keeps the limits. If not, the caller must act on what `measure` says."""

    def set_cpu(self, vcore: int) -> None: ...

    def raise_memory(self, limit: int) -> None:
        """For a limit that is higher than before, or none."""

    def lower_memory(self, limit: int) -> bool:
        """May be slow. False, with nothing changed, if the slot's use cannot be brought under it."""

    def measure(self, keeper: int | None) -> Use:
        """May be slow unless `by_kernel`."""

    def kills(self) -> int:
        """How many of the slot's processes the kernel has killed for lack of memory."""

    def renew(self) -> None:
        """Between workers: stops counting what earlier tasks left in memory. The limits must be set again."""

    def remove(self) -> bool:
        """False if it has to be tried again."""
