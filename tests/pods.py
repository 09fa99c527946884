"""Writes manifests for tests, as JSON, which is YAML too."""

import json

PREFIX = "yunikorn.apache.org/"


def container(script=None, name="main", requests=None, **keys):
    command = {"command": ["sh", "-c", script]} if script else {}
    return {"name": name, **command, "resources": {"requests": requests or {}}, **keys}


def pod(name, *containers, labels=None, annotations=None, **spec):
    """In an application of its own name, unless the labels say otherwise."""
    metadata = {"name": name, "labels": {"applicationId": name, **(labels or {})}, "annotations": annotations}
    spec = {"containers": list(containers) or [container()], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def deployment(name, replicas, *containers, **keys):
    template = pod(name, *containers, **keys)
    spec = {"replicas": replicas, "template": {key: template[key] for key in ("metadata", "spec")}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def gang(members, cpu, parameters=""):
    """The annotations of a member of a gang with one task group."""
    groups = [{"name": "workers", "minMember": members, "minResource": {"cpu": cpu}}]
    return {
        PREFIX + "task-groups": json.dumps(groups),
        PREFIX + "task-group-name": "workers",
        PREFIX + "schedulingPolicyParameters": parameters,
    }


def as_text(*manifests):
    return "\n---\n".join(json.dumps(each, indent=2) for each in manifests)
