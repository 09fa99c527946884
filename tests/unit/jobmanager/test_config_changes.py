import pytest

from jobmanager.config.changes import describe_changes
from tests.unit.jobmanager.queue_files import config_of, file_with

DRAINS = "is removed, so it drains: its work carries on, and it takes no more"


def changes(old, new):
    return describe_changes(config_of(old), config_of(new))


def test_another_spelling_is_no_change():
    old = file_with("{name: ML, submitacl: 'a,b', resources: {max: {vcore: 1, memory: 1Gi}}}")
    new = file_with("{name: ml, submitacl: 'b,a', resources: {max: {memory: 1024Mi, vcore: 1000m}}}")

    assert changes(old, new) == []


def test_queues_come_and_go():
    old = file_with("{name: a, queues: [{name: b}]}, {name: x}, {name: y}")
    new = file_with("{name: c, resources: {max: {vcore: 2}}}, {name: y}, {name: x}")

    assert changes(old, new) == [
        f"queue root.a {DRAINS}",
        f"queue root.a.b {DRAINS}",
        "queue root.c is added (max 2 CPUs)",
        "queue root: the queues below it are in a new order",
    ]


@pytest.mark.parametrize(
    ("old", "new", "sentence"),
    [
        ("resources: {max: {vcore: 4}}", "resources: {max: {vcore: 8}}", "max 4 CPUs -> 8 CPUs"),
        ("resources: {max: {memory: 1001M}}", "", "max 1001M of memory -> unlimited"),
        ("", "resources: {guaranteed: {licence: 2}}", "guaranteed none -> 2 licence"),
        ("", "maxapplications: 3", "maxapplications unlimited -> 3"),
        ("submitacl: '*'", "submitacl: 'b,a g'", "submitacl everyone -> users a, b and group g"),
        ("adminacl: ann", "", "adminacl user ann -> nobody"),
        ("", "properties: {preemption.delay: 1m}", "preemption.delay 30s -> 1m"),
        ("", "limits: [{users: [ann], maxapplications: 1}]", "limit of user ann: none -> 1 application"),
        (
            "limits: [{groups: [g, h], maxapplications: 1}]",
            "limits: [{groups: [h, g], maxapplications: 1}]",
            "its limits are in a new order or grouping",
        ),
        (
            "childtemplate: {maxapplications: 1}",
            "childtemplate: {maxapplications: 2}",
            "childtemplate maxapplications 1 -> 2",
        ),
        (
            "queues: [{name: b}]",
            "queues: [{name: b}], properties: {application.resource.multiplier: 1.5}",
            "application.resource.multiplier 1 -> 1.5",
        ),
        (
            "childtemplate: {maxapplications: 1}",
            "childtemplate: {maxapplications: 1, properties: {application.resource.multiplier: 2}}",
            "childtemplate application.resource.multiplier inherited -> 2",
        ),
        ("childtemplate: {maxapplications: 1}", "", "childtemplate is removed"),
    ],
)
def test_a_setting_of_a_queue(old, new, sentence):
    assert changes(*(file_with(f"{{name: a, {keys}}}") for keys in (old, new))) == [
        f"queue root.a: {sentence}"
    ]


def test_an_inherited_change_is_told_once():
    fair = file_with(root="submitacl: '*', properties: {application.sort.policy: fair}")

    assert changes(file_with(), fair) == ["queue root: application.sort.policy fifo -> fair"]


def test_partitions_and_their_rules():
    rule = "{name: user, create: true, filter: {groups: [g]}, parent: {name: tag, value: team}}"
    new = file_with(partition=f"preemption: {{enabled: false}}, placementrules: [{rule}]")
    new = new.removesuffix("]") + ", {name: gpu, queues: []}]"

    assert changes(file_with(), new) == [
        "partition default: preemption on -> off",
        "partition default: placement rule 1 none -> user with create, only for group g, under (tag team)",
        "partition gpu is added",
        "queue root in partition gpu is added",
    ]
    assert "partition gpu is removed" in changes(new, file_with())
