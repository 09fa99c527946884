import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobmanager.core.config import RECOVERY_QUEUE, Filter, Rule
from jobmanager.core.names import QUEUE_NAME
from jobmanager.core.placement import DYNAMIC_DEPTH, FORCE_TAG, Applicant, Rejection, place, why_passed_over
from tests.unit.jobmanager.queue_files import config_of, file_with, placeable

TREE = (
    config_of(
        file_with(
            "{name: default, submitacl: '*'}, {name: people, parent: true, submitacl: '*'},"
            "{name: ml, submitacl: 'ann ml', queues: [{name: training}, {name: serving}]},"
            "{name: old, submitacl: '*'}, {name: gone, parent: true, submitacl: '*'}",
            root="adminacl: admin",
        )
    )
    .partitions[0]
    .root
)
QUEUES = placeable(TREE)
QUEUES["root.old"].draining = QUEUES["root.gone"].draining = True
CREATE = Rule("provided", create=True)


def asking(queue, *rules, user="ann", groups=()):
    return place(Applicant(user, groups, queue), rules, QUEUES, fall_back=False)


def test_only_an_application_that_may_fall_back_does():
    assert place(Applicant("ann", queue="nowhere"), (), QUEUES) == "root.default"
    assert asking("nowhere") == Rejection(
        "there is no queue root.nowhere\n"
        "queues open to this user: root.default, root.ml.training, root.ml.serving"
    )


@pytest.mark.parametrize("queue", ["root.ml.trainig", "training", "ml.training"])
def test_a_near_miss_is_suggested(queue):
    assert '(did you mean "root.ml.training"?)' in asking(queue).reason


@pytest.mark.parametrize(
    ("queue", "words"),
    [
        ("root.ml", "is a parent, and work runs only in leaves: it has root.ml.training, root.ml.serving"),
        ("root.old", "root.old has left queues.yaml and is draining"),
        ("root.new", 'user "ann" may not create queue root.new under root'),
        ("root.@recovery@", "only for recovered applications"),
        ("", "no queue was given"),
    ],
)
def test_the_next_rule_runs_after(queue, words):
    assert words in asking(queue, CREATE).reason
    assert asking(queue, CREATE, Rule("fixed", value="default")) == "root.default"


@pytest.mark.parametrize(
    ("queue", "words"),
    [
        ("root.default.x", "because root.default is a leaf"),
        ("root.gone.x", "draining"),
        ("root..x", "cannot name a queue"),
        ("a\x1b[2J\n", '"a\\x1b[2J\\n" cannot name a queue'),
        ("root.people" + ".x" * (DYNAMIC_DEPTH - 1), f"limit of {DYNAMIC_DEPTH} levels"),
    ],
)
def test_no_rule_runs_after(queue, words):
    assert words in asking(queue, CREATE, Rule("fixed", value="default")).reason


def test_a_group_admits_its_members():
    assert asking("ROOT.ML.Serving", user="bob", groups=("ml",)) == "root.ml.serving"
    assert asking("root.ml.serving", user="bob", groups=("web",)).reason == (
        'user "bob" (groups: web) may not submit to queue root.ml.serving: '
        "no submitacl or adminacl there or above admits them\nqueues open to this user: root.default"
    )


def test_a_rejection_gives_a_repeated_cause_once():
    rules = [Rule("fixed", value="root.ml.serving", filter=Filter(groups=(team,))) for team in "abc"]
    without_default = {path: QUEUES[path] for path in ("root", "root.ml", "root.ml.serving")}

    assert place(Applicant("bob"), rules, without_default).reason.startswith(
        'rule 1 (fixed): the rule\'s filter leaves out user "bob", and so for the next 2; there is no root'
    )


def test_a_rejection_answers_for_each_rule():
    rules = [Rule("tag", value="team"), Rule("user", filter=Filter(deny=True, users=("bob",)))]
    without_default = {path: QUEUES[path] for path in ("root", "root.ml", "root.ml.serving")}

    assert place(Applicant("bob"), rules, without_default).reason == (
        'rule 1 (tag): no tag "team" was given; rule 2 (user): the rule\'s filter leaves out user "bob"; '
        "there is no root.default to fall back on\n"
        "no queue is open to this user; an admin can add one in queues.yaml, or correct the user's groups"
    )
    assert (
        'leaves out user "bob" (groups: vison)'
        in place(Applicant("bob", ("vison",)), rules, without_default).reason
    )


def test_a_queue_that_was_passed_over_has_its_cause():
    usual = [Rule("provided"), Rule("user", create=True)]

    def why(queue, rules=usual):
        return why_passed_over(Applicant("bob", ("web",), queue), rules, QUEUES)

    assert why("defalt") == 'there is no queue root.defalt (did you mean "root.default"?)'
    assert "may not submit to queue root.ml.serving" in why("root.ml.serving")
    assert why("default") == why("") == why("defalt", [Rule("fixed", value="root.default")]) == ""


def test_a_fixed_rule_is_a_full_path_only_from_the_root():
    under_root = Rule("user", create=True, parent=Rule("fixed", value="root"))

    assert asking("", under_root, user="admin") == "root.admin"
    assert asking("", Rule("fixed", create=True, value="rooted"), user="admin") == "root.rooted"


def test_tags_are_found_in_any_case():
    rule = Rule("tag", create=True, value="team", parent=Rule("fixed", value="people"))

    assert place(Applicant("bob", tags={"Team": "A.b"}), [rule], QUEUES) == "root.people.a_dot_b"
    assert place(Applicant("bob", tags={FORCE_TAG: "true"}), [rule], QUEUES) == RECOVERY_QUEUE


@pytest.mark.parametrize(
    ("entries", "passes"),
    [(("n+",), True), (("^n",), False), (("^[[:alpha:]]+$",), True), (("a.*", "x"), False), (("an",), False)],
)
def test_only_a_lone_entry_with_a_special_character_is_a_pattern(entries, passes):
    rule = Rule("fixed", value="default", filter=Filter(users=entries))

    assert (asking("", rule) == "root.default") == passes


LEVELS = st.sampled_from(
    ["root", "ml", "People", "default", "gone", "old", "new", "@recovery@", "", "\u212a"]
)
NAMES = st.lists(LEVELS, max_size=3).map(".".join) | st.lists(LEVELS, max_size=2).map(
    lambda x: ".".join(["root", *x])
)
KINDS = st.sampled_from(["provided", "user", "tag", "fixed"])
RULES = st.builds(Rule, KINDS, st.booleans(), NAMES, st.none() | st.builds(Rule, KINDS, st.booleans(), NAMES))


@given(st.sampled_from(["ann", "admin", "a.b"]), NAMES, st.lists(RULES, max_size=3), st.booleans())
def test_whatever_is_chosen_can_hold_the_application(user, queue, rules, fall_back):
    path = place(Applicant(user, queue=queue), rules, QUEUES, fall_back)
    if isinstance(path, Rejection):
        assert path.reason.replace("\n", "", 1).isprintable()
        return
    nearest = max((each for each in QUEUES if f"{path}.".startswith(f"{each}.")), key=len)

    assert path == path.lower() and all(map(QUEUE_NAME.fullmatch, path.split(".")))
    assert QUEUES[nearest].is_leaf == (nearest == path)
    assert QUEUES[nearest].admits(user, ()) and not QUEUES[nearest].draining
    assert not path.startswith(RECOVERY_QUEUE)
