"""Writes queues files for tests, as JSON, which is YAML too."""

import json


def queue(name, guaranteed=None, max=None, **keys):
    """A queue, with its guarantee and maximum in CPUs."""
    resources = {kind: {"vcore": cpus} for kind, cpus in (("guaranteed", guaranteed), ("max", max)) if cpus}
    return {"name": name, **({"resources": resources} if resources else {}), **keys}


def write_queues(path, *queues, delay="100ms"):
    """Open to all, with these under the root. Jobs go to the queue that they name, or to root.default."""
    root = queue("root", submitacl="*", queues=[queue("default"), *queues])
    for leaf in root["queues"]:
        leaf["properties"] = {"preemption.delay": delay, **leaf.get("properties", {})}
    partition = {"name": "default", "placementrules": [{"name": "provided"}], "queues": [root]}
    path.write_text(json.dumps({"partitions": [partition]}, indent=2))
    return path


def usage(client, field="allocated"):
    """CPUs by queue, where there are any."""
    return {each.name: cpus for each in client.queues() if (cpus := getattr(each, field)["cpus"])}
