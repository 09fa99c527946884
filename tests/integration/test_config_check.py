"""`slotyard config check`, which needs no cluster."""

import json

from tests.support import ROOT

MISTAKES = """\
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: data
            resources:
              gauranteed: {vcore: 2}
          - name: data
          - name: ml
            resources:
              guaranteed: {vcore: 4}
              max: {memory: 4}
            queues:
              - {name: a, resources: {guaranteed: {vcore: 3}}}
              - {name: b, resources: {guaranteed: {vcore: 3}}}
"""


def check(cluster, text, *flags, status):
    (cluster.directory / "queues.yaml").write_text(text)
    return cluster.cli("config", "check", "queues.yaml", *flags, status=status)


def test_every_mistake_is_listed_with_its_place_and_a_way_out(cluster):
    done = check(cluster, MISTAKES, status=2)

    assert done.stdout == ""
    assert done.stderr.splitlines() == [
        'error: queues.yaml:9: unknown key "gauranteed" in queue root.data, under resources'
        ' (did you mean "guaranteed"?)',
        "error: queues.yaml:10: name of queue root.data is a duplicate of the one on line 7",
        "       rename one or merge the two; letter case does not tell them apart",
        "error: queues.yaml:13: the queues below queue root.ml are guaranteed 6 CPUs in all,"
        " above its guarantee of 4 CPUs",
        "       lower their resources.guaranteed, or raise that amount",
        "warning: queues.yaml:14: resources.max.memory of queue root.ml is only 4 bytes",
        "         for more, give a unit, as in 4Mi or 4Gi",
        "queues.yaml has 3 errors and 1 warning",
    ]


def test_json_lists_the_same_problems(cluster):
    report = json.loads(check(cluster, MISTAKES, "--json", status=2).stdout)

    assert (report["file"], report["valid"]) == ("queues.yaml", False)
    found = [(problem["line"], problem["warning"]) for problem in report["problems"]]
    assert found == [(9, False), (10, False), (13, False), (14, True)]


def test_a_warning_is_no_failure(cluster):
    example = (ROOT / "examples" / "queues.yaml").read_text()

    done = check(cluster, example.replace("maxresources: {vcore: 2}", "maxresources: {memory: 4}"), status=0)

    assert done.stdout.splitlines() == [
        "queues.yaml is valid, with 1 warning: 1 partition, 7 queues, 0 placement rules",
        "partition default: backfill predictive, node order least-stranding",
    ]
    assert done.stderr.startswith("warning: queues.yaml:")


def test_a_file_that_names_no_policy_is_shown_what_it_gets(cluster):
    done = check(cluster, "partitions: [{name: default, queues: [{name: a, submitacl: '*'}]}]", status=0)

    assert done.stdout.endswith("partition default: backfill none, node order fair\n")


def test_an_empty_file_is_answered_with_one_that_works(cluster):
    complaint = check(cluster, "", status=2).stderr

    assert complaint.startswith("error: queues.yaml: the file is empty\n")
    assert check(cluster, complaint.splitlines()[1].partition("is: ")[2], status=0).stderr == ""


def test_the_summary_says_when_a_jobmanager_would_refuse_the_file(cluster):
    done = check(cluster, "partitions: [{name: gpu, queues: [{name: a, submitacl: '*'}]}]", status=0)

    assert "a JobManager refuses it" in done.stdout and "valid" not in done.stdout


def test_a_missing_file(cluster):
    done = cluster.cli("config", "check", "absent.yaml", status=2)

    assert done.stderr == "error: cannot read absent.yaml: No such file or directory\n"
