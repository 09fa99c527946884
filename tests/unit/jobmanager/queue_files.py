"""Builds small queues.yaml files, and the tree that placement sees, for tests."""

from dataclasses import dataclass

from jobmanager.config.loading import load


@dataclass
class Queue:
    is_leaf: bool
    acls: tuple
    draining: bool = False

    def admits(self, user, groups):
        return any(acl.admits(user, groups) for acl in self.acls)


def placeable(queue, path="root", acls=()):
    acls = (*acls, queue.submit_acl, queue.admin_acl)
    found = {path: Queue(not queue.is_parent, acls)}
    for child in queue.children:
        found |= placeable(child, f"{path}.{child.name}", acls)
    return found


def file_with(queues="{name: a}", root="submitacl: '*'", partition=""):
    """Arguments are in YAML's flow style: the root's children, its other keys, and the partition's."""
    root_keys = ", ".join(filter(None, ["name: root", root, f"queues: [{queues}]"]))
    return f"partitions: [{{name: default, queues: [{{{root_keys}}}], {partition}}}]"


def config_of(text):
    loaded = load(text)
    assert loaded.config is not None, loaded.problems
    return loaded.config
