"""Which GPUs a node offers, through the real nvidia-ml-py and a stand-in for the driver."""

import asyncio
import ctypes
import sys

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from slotyard import InvalidRequest
from slotyard.wire.checks import check_gpu_type
from taskmanager import gpus, nvml
from taskmanager.gpus import VISIBLE, find_gpus, part_of_gpus, type_of, visible_ids, watch_foreign
from tests.nvml import Card, Driver

A, B, T4 = Card("GPU-aa11", 1), Card("GPU-aa22", 2), Card("GPU-cc33", 3, "Tesla T4")
SPLIT = [
    A._replace(mig=True),
    B,
    Card("MIG-one", 0, "NVIDIA A100-SXM4-80GB MIG 3g.40gb", parent=0),
    Card("MIG-two", 4, "NVIDIA A100-SXM4-80GB MIG 1g.10gb", parent=0),
]


@pytest.fixture(autouse=True)
def _no_gpus(monkeypatch):
    monkeypatch.delenv(VISIBLE, raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(nvml, "_has_driver", lambda: False)


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(_no_gpus, _built, monkeypatch):
    monkeypatch.setenv("NVML_STAND_IN", _built.env["NVML_STAND_IN"])
    monkeypatch.setattr(nvml, "_has_driver", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(_built.library)))
    return _built


def offered(declared=None):
    return {gpu.id: gpu.type for gpu in find_gpus(declared, None)}


@pytest.mark.parametrize(
    ("visible", "declared", "ids"),
    [
        (None, None, []),
        (None, 2, ["0", "1"]),
        ("", None, []),
        ("-1", None, []),
        ("4, 5,6", None, ["4", "5", "6"]),
        ("4,5,6", 2, ["4", "5"]),
        ("4,5", 0, []),
        ("0,2,-1,1", None, ["0", "2"]),
        ("1,01,1", None, ["1"]),
        ("GPU-ab,MIG-cd,MIG-GPU-ef/1/0,all,3", None, ["GPU-ab", "MIG-cd", "MIG-GPU-ef/1/0"]),
    ],
)
def test_without_nvml_ids_are_taken_on_trust(monkeypatch, visible, declared, ids):
    if visible is not None:
        monkeypatch.setenv(VISIBLE, visible)
    assert [(gpu.id, gpu.type) for gpu in find_gpus(declared, "t4")] == [(id, "t4") for id in ids]


def test_more_than_there_are_cannot_be_declared(driver, monkeypatch):
    driver.has(A, B)
    with pytest.raises(InvalidRequest, match="--gpus 3 needs 3, but the driver finds 2"):
        offered(3)
    monkeypatch.setenv(VISIBLE, "1")
    with pytest.raises(InvalidRequest, match="CUDA_VISIBLE_DEVICES='1' allows 1"):
        offered(2)


def test_indexes_follow_the_bus_and_not_nvml(driver):
    driver.has(T4, A)
    assert offered() == {"0": "a100", "1": "t4"}
    assert [(gpu.type, gpu.memory) for gpu in find_gpus(1, "big")] == [("big", 16 << 30)]


def test_card_that_cannot_be_opened_is_left_out_and_the_rest_go_by_uuid(driver):
    driver.has(A._replace(bus=-1), T4)
    assert offered() == {"GPU-cc33": "t4"}


@pytest.mark.parametrize(
    ("visible", "expected", "warnings"),
    [
        ("GPU-c,GPU-aa11", {"GPU-c": "t4", "GPU-aa11": "a100"}, []),
        ("GPU-c,GPU-aa,GPU-aa11", {"GPU-c": "t4"}, ["gpu_id_invalid"]),
        ("2,GPU-cc33,7,0", {"2": "t4"}, ["gpu_indexes_read_in_pci_order", "gpu_id_invalid"]),
    ],
)
def test_variable_restricts_what_nvml_finds(driver, monkeypatch, visible, expected, warnings):
    driver.has(A, B, T4)
    monkeypatch.setenv(VISIBLE, visible)
    with capture_logs() as logs:
        assert offered() == expected
    assert [each["event"] for each in logs] == warnings


def test_card_in_mig_mode_is_offered_as_its_instances(driver, monkeypatch):
    driver.has(*SPLIT)
    assert offered() == {"MIG-one": "a100-3g.40gb", "MIG-two": "a100-1g.10gb", "GPU-aa22": "a100"}
    monkeypatch.setenv(VISIBLE, "MIG-GPU-aa11/4/0,0")
    assert list(offered()) == ["MIG-GPU-aa11/4/0", "MIG-one"]


def test_driver_that_cannot_be_asked_gets_a_warning_with_the_way_out(driver, monkeypatch):
    driver.has()
    with capture_logs() as logs:
        assert offered(1) == {"0": ""}
        monkeypatch.setitem(sys.modules, "pynvml", None)
        assert offered() == {}
    assert "nvidia-smi" in logs[0]["advice"]
    assert "slotyard[gpu]" in logs[1]["advice"]


def test_taskmanagers_on_one_machine_share_no_device(driver):
    driver.has(A, B, T4)
    assert [part_of_gpus(part, 2, None) for part in range(2)] == [["0", "1"], ["2"]]
    assert [part_of_gpus(part, 4, None) for part in range(4)] == [["0"], ["1"], ["2"], []]
    assert [part_of_gpus(part, 2, 1) for part in range(2)] == [["0"], ["1"]]
    with pytest.raises(InvalidRequest, match="--gpus 2 for each of 2 TaskManagers needs 4"):
        part_of_gpus(0, 2, 2)


def test_device_is_foreign_while_it_computes_and_no_slot_holds_it(driver, monkeypatch):
    monkeypatch.setattr(gpus, "WATCH_SECONDS", 0.001)
    busy = [card._replace(processes=2) for card in (A, B, T4)]

    async def scenario():
        reports, ours = asyncio.Queue(), {"1"}
        driver.has(busy[0], busy[1], T4)
        watcher = asyncio.create_task(watch_foreign(find_gpus(None, None), lambda: ours, reports.put_nowait))
        await asyncio.sleep(0)
        assert reports.get_nowait() == ["0"]
        driver.has(A._replace(processes=-1), busy[1], busy[2])
        assert await reports.get() == ["0", "2"], "a failed look frees nothing"
        ours.clear()
        assert await reports.get() == ["0", "1", "2"]
        driver.has(A, B, T4)
        while await reports.get():
            pass
        assert watcher.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 30))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("Tesla V100-SXM2-16GB", "v100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti"),
        ("NVIDIA RTX A6000", "rtxa6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA TITAN RTX", "titanrtx"),
        ("NVIDIA L40S", "l40s"),
    ],
)
def test_type_is_the_short_name_of_the_model(model, name):
    assert type_of(model) == name


@given(st.text() | st.text("GPUMI- mig,01.", max_size=20))
def test_any_text_gives_a_type_that_jobs_can_name_and_distinct_ids(text):
    if name := type_of(text):
        check_gpu_type("type", name)
    with capture_logs():
        ids = visible_ids(text)
    assert visible_ids(",".join(ids)) == ids
