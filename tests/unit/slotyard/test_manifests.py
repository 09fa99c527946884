import json
from contextlib import suppress
from fractions import Fraction

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slotyard import InvalidRequest, Refused
from slotyard.manifests.encoding import decode, encode
from slotyard.manifests.model import TaskGroup
from slotyard.manifests.quantities import parse_quantity
from slotyard.manifests.reading import read_manifests
from slotyard.manifests.variables import expand
from tests.pods import PREFIX, as_text, container, deployment, gang, pod
from tests.support import ROOT

NGINX = (ROOT / "examples" / "nginx" / "nginx.yaml").read_text()
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def template(manifest):
    (workload,) = read_manifests(as_text(manifest), "m.yaml").workloads
    return workload.template


def errors(text):
    with pytest.raises(InvalidRequest) as caught:
        read_manifests(text, "m.yaml")
    return str(caught.value).splitlines()


def without_kind(manifest):
    return {key: manifest[key] for key in ("metadata", "spec")}


def node_affinity(*terms):
    return {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [term]} for term in terms]}}
    }


def test_the_example_pod():
    file = read_manifests(NGINX, "nginx.yaml")

    (workload,) = file.workloads
    application = workload.template.application
    assert workload.pods("1.1") == {"yunikorn/nginx@1.1": "nginx"}
    assert (application.id, application.queue) == ("nginx_2019_01_22_00001", "root.sandbox")
    assert (application.user, application.tags) == ("nobody", {"namespace": "yunikorn"})
    assert workload.template.ask.resources == {"vcore": 500, "memory": 1024000000}
    assert workload.template.ask.tags["kubernetes.io/label/app"] == "nginx"
    assert file.notes == [
        "nginx.yaml:14: no image is pulled: commands run directly on the node, with what it has"
    ]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"---\n# nothing\n---\n{text}---\n",
        lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
        lambda text: yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(text)]}),
        lambda text: f"{text}---\nkind: Service\nspec: {{ports: [{{port: 80}}]}}\n",
        lambda text: json.dumps({"kind": "PodList", "items": [without_kind(yaml.safe_load(text))]}),
        lambda text: text.replace("image:", "ports: [{hostPort: 0}]\n      image:"),
        lambda text: text.replace("image:", "envFrom: [{secretRef: {optional: true}}]\n      image:"),
        lambda text: text.replace("500m", "0.5").replace("1024M", '"1.024e9"'),
    ],
)
def test_other_ways_to_write_it_mean_the_same(rewrite):
    assert read_manifests(rewrite(NGINX), "m").workloads == read_manifests(NGINX, "m").workloads


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("2", 2), ("0.1", Fraction(1, 10)), (".5", Fraction(1, 2)), ("+1.", 1), ("100m", Fraction(1, 10))],
        *[
            ("1k", 1000),
            ("1.5Gi", 3 << 29),
            ("1e3", 1000),
            ("1E3", 1000),
            ("1E", 10**18),
            ("12e-1", Fraction(6, 5)),
        ],
    ],
)
def test_quantities(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize(
    "text", ["", "-1", "1K", "1gi", "1GB", "1 Gi", "1,5", "1e", "1e3Mi", "1e999", "0x10"]
)
def test_what_is_not_a_quantity(text):
    with pytest.raises(InvalidRequest):
        parse_quantity(text)


def test_request_is_the_peak_of_init_containers_sidecars_and_containers_plus_overhead():
    manifest = pod(
        "p",
        container(name="a", requests={"cpu": "1", "memory": "1Gi"}),
        container(name="b", requests={"cpu": "0.5", "example.com/key": "0.2", "ephemeral-storage": "1Gi"}),
        initContainers=[
            container(name="early", requests={"cpu": "2100m"}),
            container(name="sidecar", requests={"cpu": "250m", "memory": "1Gi"}, restartPolicy="Always"),
            container(name="late", requests={"cpu": "2"}),
        ],
        overhead={"cpu": "100m"},
    )

    assert template(manifest).ask.resources == {"vcore": 2350, "memory": 2 << 30, "example.com/key": 1}
    manifest["spec"]["resources"] = {"requests": {"cpu": "4"}}
    assert template(manifest).ask.resources == {"vcore": 4100, "memory": 2 << 30, "example.com/key": 1}


@pytest.mark.parametrize("place", ["labels", "annotations"])
@pytest.mark.parametrize("prefix", ["", "slotyard/", PREFIX])
def test_the_multiplier_becomes_an_application_tag(place, prefix):
    name = "application.resource.multiplier"

    file = read_manifests(as_text(pod("p", container("true"), **{place: {prefix + name: "1.5"}})), "m.yaml")

    assert (file.workloads[0].template.application.tags[name], file.notes) == ("1.5", [])
    for bad in ("0.5", "1001", "nan", "2x"):
        assert "a number from 1 to 1000" in errors(as_text(pod("p", **{place: {prefix + name: bad}})))[0]


@pytest.mark.parametrize("places", [["requests"], ["limits"], ["requests", "limits"]])
def test_gpus_are_asked_for_by_a_request_or_a_limit(places):
    main = container("true", resources={place: {"nvidia.com/gpu": 2} for place in places})

    file = read_manifests(as_text(pod("p", main)), "m.yaml")

    assert (file.workloads[0].template.ask.resources, file.notes) == ({"vcore": 10, "nvidia.com/gpu": 2}, [])


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"limits": {"nvidia.com/gpu": "500m"}}, "not a whole number"),
        ({"requests": {"gpu": 1}, "limits": {"gpu": 2}}, "make them equal"),
        ({"requests": {"gpu": 1, "nvidia.com/gpu": 1}}, "ask under one name"),
        ({"requests": {"gpus": 1}}, 'did you mean "nvidia.com/gpu"'),
    ],
)
def test_mistakes_about_gpus(resources, words):
    (error,) = errors(as_text(pod("p", container(resources=resources))))

    assert words in error


def test_limits_do_not_count_and_what_has_no_effect_is_said():
    lone = container(resources={"limits": {"memory": "1Gi"}}, ports=[{"containerPort": 80}])
    manifest = deployment("d", 1, lone, volumes=[{"name": "v"}], labels={"applicationID": "x"})
    manifest["metadata"]["labels"] = {"queue": "root.ml"}

    file = read_manifests(as_text(manifest), "m.yaml")

    assert file.workloads[0].template.ask.resources == {"vcore": 10}
    notes = "\n".join(file.notes)
    for part in (
        "memory has a limit and no request",
        "only holds its resources",
        "ports (line",
        "volumes (line",
    ):
        assert part in notes
    assert 'did you mean "applicationId"' in notes
    assert "queue has no effect on a Deployment" in notes


def test_first_source_of_the_application_and_queue_wins():
    labels = {PREFIX + "app-id": "1", "applicationId": "3", "spark-app-selector": "4"}
    labels |= {PREFIX + "queue": "1", "queue": "3"}
    annotations = {PREFIX + "app-id": "2", PREFIX + "queue": "2"}
    manifest, found = pod("p"), []
    manifest["metadata"] |= {"labels": labels, "annotations": annotations}
    for source, keys in [
        (labels, [PREFIX + "app-id", PREFIX + "queue"]),
        (annotations, list(annotations)),
        (labels, ["applicationId", "queue"]),
        (labels, ["spark-app-selector"]),
        (labels, []),
    ]:
        application = template(manifest).application
        found.append((application.id, application.queue))
        for key in keys:
            del source[key]

    assert found == [("1", "1"), ("2", "2"), ("3", "3"), ("4", ""), ("yunikorn-default-autogen", "")]


def test_user_priority_preemption_and_constraints():
    found = template(
        pod(
            "p",
            annotations={
                PREFIX + "user.info": '{"user": "ada", "groups": ["ml"]}',
                PREFIX + "allow-preemption": "false",
            },
            priority=-5,
            preemptionPolicy="Never",
            nodeSelector={"disk": "ssd", "kubernetes.io/os": "linux", "kubernetes.io/hostname": "lab5"},
            affinity=node_affinity({"key": "zone", "operator": "In", "values": ["a"]}),
        )
    )

    assert (found.application.user, found.application.groups, found.ask.priority) == ("ada", ("ml",), -5)
    assert {name: value for name, value in found.ask.tags.items() if not name.startswith("kubernetes")} == {
        "slotyard/allow-preempt-self": "false",
        "slotyard/allow-preempt-other": "false",
        "slotyard/require/disk": "ssd",
        "slotyard/require/zone": "a",
        "slotyard/require/kubernetes.io/hostname": "lab5",
    }


def test_naming_a_node_gives_no_standing_in_preemption():
    tags = template(pod("p", nodeName="lab5")).ask.tags
    assert [name for name in tags if not name.startswith("kubernetes")] == [
        "slotyard/require/kubernetes.io/hostname"
    ]


def test_gang():
    found = template(
        pod("p", annotations=gang(3, "500m", "placeholderTimeoutInSeconds=60 gangSchedulingStyle=Hard"))
    )

    assert found.application.task_groups == (TaskGroup("workers", 3, {"vcore": 500}, {}),)
    assert (found.application.hard, found.application.placeholder_timeout) == (True, 60)
    assert found.ask.task_group == "workers"


def test_variables_are_replaced_as_in_kubernetes():
    env = [
        {"name": "EARLY", "value": "$(A)"},
        {"name": "A", "value": 1},
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "L", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['l']"}}},
        {"name": "B", "value": "$(A)@$(NODE) \U0001f600"},
    ]
    only = container(command=["echo", "$(B)"], args=["$$(A)", "$(date)", "$(EARLY)", "$A $"], env=env)

    argv, values = expand(
        template(pod("p", only, labels={"l": "$(A)"})).containers[0], {"spec.nodeName": "lab5"}
    )

    assert argv == ["echo", "1@lab5 \U0001f600", "$(A)", "$(date)", "$(A)", "$A $"]
    assert values["L"] == "$(A)"


def test_every_mistake_is_listed_with_its_line():
    text = NGINX.replace("schedulerName", "shedulerName").replace("1024M", "1GB").replace("cpu:", "cpus:")

    assert errors(text.replace("[sh, -c]", "sh -c")) == [
        'm.yaml:11: unknown key "shedulerName" in spec (did you mean "schedulerName"?)',
        'm.yaml:17: command must be a list: write [a, b], or start each item with "- "',
        'm.yaml:33: unknown resource "cpus" (did you mean "cpu"?)',
        "m.yaml:34: memory: '1GB' is not a quantity such as 2, 0.5, 500m, 1024M or 1.5Gi",
    ]


DOUBLING = [{"name": "A", "value": "xx"}, *[{"name": "A", "value": "$(A)$(A)"}] * 60]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"kind": "Service"}, "no Pod and no Deployment"),
        ({"kind": "StatefulSet"}, "write it as a Pod or a Deployment"),
        ({"kind": "pod"}, 'did you mean "Pod"'),
        (pod("Web"), "lower-case"),
        (pod("p", containers=[]), "at least one container"),
        (pod("p", container(), container()), "two containers are named"),
        (pod("p", restartPolicy="never"), "must be one of Always, OnFailure, Never"),
        (deployment("d", 1, restartPolicy="Never"), "must be one of Always"),
        (deployment("d", -1), "whole number from 0"),
        (pod("p", container("true", workingDir="here")), "absolute path"),
        (pod("p", container("a\0b")), "NUL"),
        (pod("p", container(command=[""])), "first word is empty"),
        (pod("p", container(command=["$(W)", "ls"], env=[{"name": "W"}])), "empty: $(W) leaves it so"),
        ({"kind": "List", "items": [without_kind(pod("p"))]}, "needs a kind"),
        (pod("p") | {"apiVersion": None}, 'needs "apiVersion: v1"'),
        (pod("p", container("true", env=DOUBLING)), "pass the limit"),
        (pod("p", container("true", envFrom=[{"secretRef": {"name": "s"}}])), "envFrom cannot be honoured"),
        (pod("p", container(ports=[{"hostPort": 80}])), "hostPort cannot be honoured"),
        (pod("p", affinity={"podAntiAffinity": {REQUIRED: [{}]}}), "podAntiAffinity cannot be honoured"),
        (pod("p", affinity=node_affinity({"key": "a", "operator": "Exists"})), "use In with one value"),
        (pod("p", topologySpreadConstraints=[{"whenUnsatisfiable": "DoNotSchedule"}]), "cannot be honoured"),
        (pod("p", schedulingGates=[{"name": "g"}]), "cannot be honoured"),
        (pod("p", nodeName="a", nodeSelector={"kubernetes.io/hostname": "b"}), "no node has"),
        (pod("p", annotations={PREFIX + "task-groups": "[{name: a}]"}), "is not JSON"),
        (pod("p", annotations={PREFIX + "task-groups": '[{"name": "a"}]'}), "needs a minMember"),
        (pod("p", annotations=gang(2, 1) | {PREFIX + "task-group-name": "worker"}), 'did you mean "workers"'),
        (pod("p", annotations=gang(2, 1, "gangSchedulingStyle=hard")), "one of Soft, Hard"),
    ],
)
def test_refusals(manifest, message):
    assert message in "\n".join(errors(as_text(manifest)))


def test_aliases_cannot_expand_without_bound():
    text = NGINX.replace("[sh, -c]", f"[&long {'x' * 50_000}{', *long' * 400}]")

    assert "expands past the limit" in errors(text)[-1]


def test_a_stored_manifest_reads_back_and_a_later_format_is_refused():
    (workload,) = read_manifests(
        as_text(deployment("d", 2, container("true"), annotations=gang(2, 1))), "m"
    ).workloads

    assert decode(encode(workload)) == workload
    with pytest.raises(Refused, match="upgrade"):
        decode(b"2" + encode(workload)[1:])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


@settings(max_examples=150)
@given(st.data(), VALUES)
def test_any_value_anywhere_is_read_or_refused(data, value):
    main = yaml.safe_load(NGINX)["spec"]["containers"][0]
    affinity = node_affinity({"key": "zone", "operator": "In", "values": ["a"]})
    manifest = deployment("d", 2, main, annotations=gang(2, 1), affinity=affinity, priority=1)
    found = list(places(manifest))
    owner, key = found[data.draw(st.integers(0, len(found) - 1))]
    owner[key] = value

    with suppress(InvalidRequest):
        (workload,) = read_manifests(as_text(manifest), "m").workloads
        assert decode(encode(workload)) == workload
