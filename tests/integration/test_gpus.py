"""Tasks get the devices that their nodes were given, and requests for GPUs that cannot be met say why."""

import getpass

import pytest

from slotyard import Command, LocalCluster, Refused
from tests.cluster import Cluster
from tests.nvml import Card, Driver, without_nvml
from tests.support import until

MADE_UP = ["GPU-8932f937", "GPU-0b5e11aa", "MIG-41b3359c", "MIG-GPU-77aa/1/0"]


@pytest.fixture(scope="module")
def _running(tmp_path_factory):
    running = Cluster(tmp_path_factory.mktemp("gpus"))
    try:
        running.start_jobmanager(wait=False)
        for name, kind, ids in (("indexed", "A100", "4,5,6"), ("named", "t4", ",".join(MADE_UP))):
            env = without_nvml(running.directory) | {"CUDA_VISIBLE_DEVICES": ids}
            running.start_taskmanager(name, "--slots", 8, "--gpu-type", kind, env=env, wait=False)
        running.await_nodes("indexed", "named")
        yield running
    finally:
        running.close()


@pytest.fixture
def lab(_running):
    yield _running
    _running.settle()


def hold(client, **options):
    script = 'echo "$CUDA_DEVICE_ORDER ${CUDA_VISIBLE_DEVICES-unset}"; exec sleep 300'
    return client.submit(Command(script, **options))


def seen_by(job, task=0):
    until(lambda: job.tasks()[task].state == "RUNNING")
    order, _, ids = until(lambda: job.logs(task)).rstrip("\n").partition(" ")
    assert order == "PCI_BUS_ID"
    return ids.split(",") if ids else []


def test_whole_gpus_are_the_listed_ones_and_never_shared(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    client = lab.client()
    pair, single, none = (
        hold(client, gpus=2, gpu_type="a100"),
        hold(client, gpus=1, gpu_type="A100"),
        hold(client),
    )
    array = hold(client, gpus=1, gpu_type="t4", array=range(4))

    assert len(two := seen_by(pair)) == 2
    assert sorted(two + seen_by(single)) == ["4", "5", "6"]
    assert sorted(id for task in range(4) for id in seen_by(array, task)) == sorted(MADE_UP)
    assert seen_by(none) == []
    assert pair.status().allocations[0].devices == two

    late = hold(client, gpus=1)
    assert (late.why().reason, "1 GPU" in late.why().message) == ("no-room", True)
    pair.cancel()
    assert seen_by(late)[0] in two


def test_halves_share_a_device_and_nodes_says_who_has_it(lab):
    client = lab.client()
    first = hold(client, gpus=0.5, gpu_type="a100")
    (device,) = seen_by(first)
    flags = ("--gpus", 0.5, "--gpu-type", "a100")
    second = client.job(int(lab.cli("submit", *flags, "--", "sleep", 300).stdout))
    assert until(lambda: second.status().allocations)[0].devices == [device]

    user = getpass.getuser()
    (held,) = (gpu for node in lab.json("nodes") for gpu in node["gpus"] if gpu["holders"])
    assert (held["id"], held["type"]) == (device, "a100")
    assert sorted((each["job"], each["user"], each["share"]) for each in held["holders"]) == [
        (job.id, user, 0.5) for job in (first, second)
    ]
    table = lab.cli("nodes").stdout
    assert f"{user} (job {first.id}, 0.5)" in table and "gpus=1/3" in table
    assert table.count(" free\n") == 6


def test_request_that_no_node_could_meet_is_refused_or_waits_and_blocks_nobody(lab):
    client = lab.client()
    error = lab.cli("submit", "--gpus", 6, "--", "true", status=1).stderr
    assert "6 GPUs" in error and "4" in error and "--wait-for-nodes" in error
    for options, word in [({"resources": {"gpuu": 1}}, "gpuu"), ({"gpus": 1, "gpu_type": "h100"}, "h100")]:
        with pytest.raises(Refused, match=word):
            client.submit(Command(["true"], **options))

    patient = hold(client, gpus=6, wait_for_nodes=True)
    why = patient.why()
    assert (why.reason, "6 GPUs" in why.message) == ("no-matching-node", True)
    client.submit(Command(["true"], gpus=4)).wait(30)


def test_gpu_that_a_stranger_uses_is_left_alone_until_it_is_free(cluster, tmp_path):
    driver, cards = Driver(tmp_path), [Card("GPU-aa", 1), Card("GPU-bb", 2)]
    driver.has(cards[0]._replace(processes=1), cards[1])
    cluster.start_jobmanager(wait=False)
    cluster.start_taskmanager("node1", "--slots", 2, env=driver.env)
    client = cluster.client()

    first, second = hold(client, gpus=1, gpu_type="a100"), hold(client, gpus=1)
    assert seen_by(first) == ["1"]
    assert second.why().reason == "no-room"
    assert "node1 0 a100 16Gi in use outside Slotyard" in " ".join(cluster.cli("nodes").stdout.split())

    driver.has(cards[0], cards[1]._replace(processes=1))
    assert seen_by(second) == ["0"]
    assert [gpu.foreign for gpu in client.nodes()[0].gpus] == [False, False]


def test_local_taskmanagers_offer_different_devices(tmp_path, monkeypatch):
    for name, value in (without_nvml(tmp_path) | {"CUDA_VISIBLE_DEVICES": "3,4,5,6,7"}).items():
        monkeypatch.setenv(name, value)
    with LocalCluster(taskmanagers=2, gpus=2) as local, local.client() as client:
        assert [[gpu.id for gpu in node.gpus] for node in client.nodes()] == [["3", "4"], ["5", "6"]]
