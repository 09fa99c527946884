"""Asks NVIDIA's driver, through the optional nvidia-ml-py, which devices there are and which are in use."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final, TypeVar

import structlog

log = structlog.get_logger()

_T = TypeVar("_T")
_LIBRARY: Final = "libnvidia-ml.so.1"


@dataclass(frozen=True, slots=True)
class Device:
    """A card, or a MIG instance of one."""

    uuid: str
    model: str
    memory: int
    handle: object
    index: int | None = None
    """A card's place in PCI order, if that is sure to be its index in CUDA."""
    instances: Sequence["Device"] | None = None
    """Of a card in MIG mode, which cannot be used whole."""
    alias: str = ""
    """An instance's id in the older form, MIG-GPU-UUID/GI/CI."""


def cards() -> list[Device] | None:
    """In PCI order. None if NVML cannot be asked."""
    if not _has_driver():
        return None
    try:
        import pynvml
    except ImportError:
        log.warning(
            "gpu_extra_missing",
            advice="this machine has an NVIDIA driver; to find its GPUs and see who uses them, "
            "pip install 'slotyard[gpu]', or else declare them with --gpus N",
        )
        return None
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.warning("nvml_unavailable", cause=str(error), advice="see whether nvidia-smi works here")
        return None
    found = []
    for number in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            found.append((_pci_address(handle) or (number,), _card(handle)))
        except pynvml.NVMLError as error:
            log.warning("gpu_unreadable", nvml_index=number, cause=str(error))
    # NVML promises no order of its own.
    ordered = [card for _, card in sorted(found, key=lambda pair: pair[0])]
    if len(ordered) < count:
        return ordered  # CUDA may or may not count the missing one, so only UUIDs are sure.
    return [replace(card, index=index) for index, card in enumerate(ordered)]


def is_computing(device: Device) -> bool | None:
    """Whether any process has a compute context on it, which a desktop has not. None if it cannot be told."""
    import pynvml

    return _optional(lambda: bool(pynvml.nvmlDeviceGetComputeRunningProcesses(device.handle)))


def _has_driver() -> bool:
    with suppress(OSError):
        ctypes.CDLL(_LIBRARY)
        return True
    return os.path.exists("/proc/driver/nvidia/version")


def _optional(ask: Callable[[], _T]) -> _T | None:
    """For what some models, drivers and containers do not tell."""
    import pynvml

    with suppress(pynvml.NVMLError):
        return ask()
    return None


def _pci_address(handle: object) -> tuple[int, ...] | None:
    import pynvml

    pci = _optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle))
    return None if pci is None else (pci.domain, pci.bus, pci.device)


def _card(handle: object) -> Device:
    import pynvml

    card = _device(handle)
    if _optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]) != pynvml.NVML_DEVICE_MIG_ENABLE:
        return card
    return replace(card, instances=list(_instances(card)))


def _instances(card: Device) -> Iterator[Device]:
    import pynvml

    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card.handle)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card.handle, number)
        except pynvml.NVMLError_NotFound:
            continue
        place = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        yield replace(_device(handle), alias=f"MIG-{card.uuid}/{place[0]}/{place[1]}")


def _device(handle: object) -> Device:
    import pynvml

    return Device(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=_optional(lambda: pynvml.nvmlDeviceGetName(handle)) or "",
        memory=_optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total) or 0,
        handle=handle,
    )
