"""Pods that change size while they run: by the multiplier, by `slotyard resize`, and by applying again."""

import json
import re

import pytest

from tests.cluster import Cluster
from tests.integration.yards import Starts, Yard
from tests.pods import container, deployment, pod
from tests.support import ROOT, is_alive, until

NGINX = ROOT / "examples" / "nginx"
APPLICATION = "nginx_2019_01_22_00001"
ONCE = {"annotations": {"application.resource.multiplier": "1"}}


@pytest.fixture(scope="module")
def _module_yard(tmp_path_factory):
    yard = Yard(Cluster(tmp_path_factory.mktemp("yard")))
    try:
        yard.start_shim()
        yard.cluster.start_jobmanager("--queues", NGINX / "queues_doubled.yaml")
        yard.cluster.start_taskmanager("lab5", "--slots", 2, "--memory", "8Gi", "--gpus", 2)
        yard.await_shim()
        yield yard
    finally:
        yard.close()
        yard.cluster.close()


@pytest.fixture
def yard(_module_yard):
    """One node of 2 CPUs, whose queues double what is asked for."""
    yield _module_yard
    _module_yard.settle()


@pytest.fixture
def starts(tmp_path):
    return Starts(tmp_path)


def allocations(yard, application):
    with yard.cluster.client() as client:
        return next((each.allocations for each in client.apps() if each.id == application), [])


def await_cpus(yard, application, *cpus):
    until(lambda: sorted(each.granted["cpus"] for each in allocations(yard, application)) == list(cpus))


def test_nginx_gets_twice_its_request_and_is_resized_up_and_down(yard, tmp_path):
    cluster, client, file = yard.cluster, yard.cluster.client(), tmp_path / "nginx.yaml"

    def apply(cpu, memory, status=0):
        file.write_text((NGINX / "nginx.yaml").read_text().replace("500m", cpu).replace("1024M", memory))
        return cluster.cli("apply", "-f", file, status=status)

    def holds(cpus, memory):
        """The pid, once the process itself and the queue both say so."""
        grant = {"cpus": cpus, "memory": memory, "gpus": 0}

        def said():
            return re.findall(r"pid (\d+) holds (.*)", job.logs())

        until(lambda: said() and json.loads(said()[-1][1]) == grant, what=grant)
        until(lambda: {each.name: each.allocated for each in client.queues()}["root.yunikorn"] == grant)
        (pid,) = {int(pid) for pid, _ in said()}
        return pid

    apply("500m", "1024M")
    until(lambda: yard.manifests()[0].pods[0].containers)
    job = client.job(yard.manifests()[0].pods[0].containers[0].job)
    pid = holds(1, 2048000000)
    assert allocations(yard, APPLICATION)[0].requested == {"cpus": 0.5, "memory": 1024000000, "gpus": 0}

    cluster.cli("resize", APPLICATION, "--factor", 2, "--wait")
    assert holds(2, 4096000000) == pid
    cluster.cli("resize", APPLICATION, "--cpus", 0.25, "--memory", "512M", "--wait")
    assert holds(0.5, 1024000000) == pid
    assert apply("750m", "2G").stdout == f"yunikorn/pod/nginx resized: 1 pod in application {APPLICATION}\n"
    assert holds(1.5, 4 * 10**9) == pid
    assert " resized: " in apply("100m", "100M").stdout
    assert holds(0.2, 2 * 10**8) == pid

    refused = apply("64", "100M", status=1)
    assert refused.stdout == "yunikorn/pod/nginx refused: it stays as it was\n"
    assert "was not resized" in refused.stderr and "2 CPUs" in refused.stderr
    assert "2 CPUs" in yard.manifests()[0].refusal
    assert " unchanged: " in apply("100m", "100M").stdout and not yard.manifests()[0].refusal
    assert holds(0.2, 2 * 10**8) == pid and is_alive(pid)


def test_waiting_and_later_pods_get_the_new_size_and_other_manifests_keep_theirs(yard, starts):
    def web(replicas, cpu):
        return deployment("web", replicas, starts.container(cpu=cpu), **ONCE)

    yard.apply(pod("cache", container(requests={"cpu": "100m"}), labels={"applicationId": "web"}, **ONCE))
    yard.apply(web(2, "1"))
    first = starts.alive("web-0")

    assert yard.apply(web(3, "300m")) == ["resized"]
    await_cpus(yard, "web", 0.1, 0.3, 0.3, 0.3)
    assert yard.apply(web(1, "64")) == ["refused"]
    assert yard.apply(web(4, "300m")) == ["scaled"]

    await_cpus(yard, "web", 0.1, 0.3, 0.3, 0.3, 0.3)
    assert starts.alive("web-0", "web-1", "web-2", "web-3")["web-0"] == first["web-0"]
    assert len(starts.all()) == 4


def test_a_pod_that_has_ended_runs_again_with_its_new_request(yard):
    def once(cpu):
        return pod("once", container("true", requests={"cpu": cpu}), restartPolicy="Never")

    yard.apply(once("100m"))
    yard.reaches("once", "Succeeded")

    assert yard.apply(once("200m")) == ["replaced"]


def test_a_limit_on_gpus_gets_devices(yard):
    main = container('echo "[$CUDA_VISIBLE_DEVICES]"', resources={"limits": {"nvidia.com/gpu": 2}})
    yard.apply(pod("trainer", main, restartPolicy="Never"))

    (run,) = yard.reaches("trainer", "Succeeded").containers

    assert yard.cluster.client().job(run.job).logs() == "[0,1]\n"


def test_a_resize_outlasts_restarts_and_is_made_once(yard, starts):
    def web(cpu):
        return deployment("web", 2, starts.container(cpu=cpu), **ONCE)

    cluster = yard.cluster
    yard.apply(web("100m"))
    pids = starts.alive("web-0", "web-1")
    yard.shims[-1].kill()
    yard.await_shim(connected=False)
    assert [yard.apply(web(cpu)) for cpu in ("400m", "64")] == [["resizing"]] * 2

    cluster.jobmanager.kill()
    cluster.jobmanager.start()
    cluster.await_nodes()
    yard.start_shim()

    until(lambda: yard.manifests()[0].refusal)
    await_cpus(yard, "web", 0.4, 0.4)
    assert yard.apply(web("400m")) == ["unchanged"]
    cluster.cli("resize", "web", "--cpus", 0.2, "--wait")
    registrations = len(yard.shims[-1].events("shim_registered"))

    cluster.jobmanager.kill()
    cluster.jobmanager.start()
    cluster.await_nodes()

    until(lambda: len(yard.shims[-1].events("shim_registered")) > registrations)
    # A shim takes resizes in order, so any that it wrongly repeats comes before this one.
    assert [yard.apply(pod("later", container(requests={"cpu": cpu}))) for cpu in ("10m", "20m")][1] == [
        "resized"
    ]
    await_cpus(yard, "web", 0.2, 0.2)
    assert starts.alive("web-0", "web-1") == pids and len(starts.all()) == 2
