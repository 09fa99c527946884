"""CUDA programs under a real driver. These skip without an idle NVIDIA GPU, in CI too, which has none."""

import shutil
import subprocess
import sys

import pytest

from slotyard import Command, Executor
from tests.support import until

pytestmark = pytest.mark.slow

# It takes a context and some memory on its first device, prints the UUIDs of all that it sees, and stays.
CUDA = """
import ctypes, sys, time, uuid
cuda, count, ids = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
if cuda.cuInit(0) == 0:
    context, memory, raw = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.create_string_buffer(16)
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1 << 28)) == 0
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    for device in range(count.value):
        assert cuda.cuDeviceGetUuid(raw, device) == 0
        ids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
print("sees", *ids, flush=True)
time.sleep(float(sys.argv[1]))
"""


def nvidia_smi(query):
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [line.split(", ") for line in lines]


def users():
    return nvidia_smi("--query-compute-apps=pid")


@pytest.fixture
def card():
    cards = shutil.which("nvidia-smi") and nvidia_smi("--query-gpu=uuid,name,memory.total")
    if not cards or len(cards[0]) != 3 or users():
        pytest.skip("needs an idle NVIDIA GPU")
    return cards[0]


@pytest.fixture(params=["by index", "by uuid"])
def client(request, card, cluster):
    cluster.start_jobmanager(wait=False)
    env = {"CUDA_VISIBLE_DEVICES": card[0]} if request.param == "by uuid" else {}
    cluster.start_taskmanager("node1", "--slots", 4, "--gpus", 1, env=env)
    return cluster.client()


def start(client, **options):
    return client.submit(Command([sys.executable, "-c", CUDA, "300"], **options))


def seen_by(job):
    until(lambda: job.tasks()[0].state == "RUNNING")
    word, *ids = until(lambda: job.logs(0)).split()
    assert word == "sees"
    return ids


def test_cuda_sees_the_granted_device_and_no_other(client, card):
    uuid, name, mebibytes = card
    (gpu,) = client.nodes()[0].gpus
    assert gpu.type and gpu.type in name.lower().replace(" ", "")
    assert gpu.memory >> 20 == int(mebibytes)
    assert seen_by(start(client, gpus=1, gpu_type=gpu.type)) == [uuid]
    assert seen_by(start(client)) == []


def test_halves_share_the_device_and_a_whole_waits_until_both_have_gone(client, card):
    halves = [start(client, gpus=0.5) for _ in range(2)]
    assert [seen_by(each) for each in halves] == [[card[0]]] * 2
    whole = start(client, gpus=1)
    assert whole.why().reason == "no-room"
    for each in halves:
        each.cancel()
    assert seen_by(whole) == [card[0]]
    assert len(users()) == 1


def test_device_is_not_offered_while_an_outsider_computes_on_it(client, card):
    with subprocess.Popen([sys.executable, "-c", CUDA, "300"], stdout=subprocess.DEVNULL) as outsider:
        try:
            until(lambda: client.nodes()[0].gpus[0].foreign)
            job = start(client, gpus=1)
            assert job.why().reason == "no-room"
        finally:
            outsider.kill()
    assert seen_by(job) == [card[0]]


def test_calls_get_the_device_and_give_it_back(client, card):
    def look():
        scope, sys.argv = {"print": lambda *words, flush: None}, ["", "0"]
        exec(CUDA, scope)
        return scope["ids"]

    with Executor(client=client, gpus=1) as executor:
        assert executor.submit(look).result(60) == [card[0]]
    until(lambda: not users())
    assert seen_by(start(client, gpus=1)) == [card[0]]
