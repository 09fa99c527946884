"""A partition's queues: builds them from the file and for placement, and ties applications to accounts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

from jobmanager.core.config import EVERYONE, RECOVERY_QUEUE, Limit, QueueConfig, Template
from jobmanager.core.namespace_quota import quota_from_tags
from jobmanager.core.objects import Application
from jobmanager.core.pools import Account
from jobmanager.core.queues import Queue


class QueueTree:
    def __init__(self, config: QueueConfig, own: bool) -> None:
        self._own = own
        self._serials = count()
        self.by_path: dict[str, Queue] = {}
        self.retired: dict[str, QueueConfig] = {}
        """By path, what earlier files said, for the applications that a restart finds in removed queues."""
        self.root = self._add(config, None)
        self.configure(config)

    def conflicts(self, config: QueueConfig, path: str = "") -> Iterator[str]:
        """Why the tree cannot take this shape while its applications run."""
        path = f"{path}.{config.name}" if path else config.name
        queue = self.by_path.get(path)
        if queue and queue.members and queue.is_leaf == config.is_parent:
            becomes = "a parent" if config.is_parent else "a leaf"
            yield f"queue {path} would become {becomes} while applications run in it"
        for child in config.children:
            yield from self.conflicts(child, path)

    def configure(self, config: QueueConfig) -> None:
        """Updates queues in place. Those that the file no longer has drain."""
        for queue in self.by_path.values():
            queue.draining = not queue.dynamic
        self._configure(self.root, config)
        for queue in self.root.subtree():
            if queue.dynamic or queue.draining:
                queue.refresh_bases()
        self._sweep(self.root, draining_only=True)

    def sweep(self) -> None:
        """Deletes the dynamic and draining queues that are empty."""
        self._sweep(self.root, draining_only=False)

    def remember(self, config: QueueConfig, path: str = "") -> None:
        path = f"{path}.{config.name}" if path else config.name
        self.retired[path] = config
        for child in config.children:
            self.remember(child, path)

    def bring_back(self, path: str) -> None:
        """Restores as much of the path as earlier files had, to finish draining."""
        queue = self.root
        for name in path.split(".")[1:]:
            config = self.retired.get(f"{queue.path}.{name}")
            if name not in queue.children and config and not queue.is_leaf:
                self._add(config, queue).draining = True
            queue = queue.children.get(name, queue)

    def leaf_for(self, path: str, tags: Mapping[str, str]) -> Queue:
        """The leaf, with any missing level created. One that cannot be a leaf gives the recovery queue."""
        queue, names = self.root, path.split(".")[1:]
        for depth, name in enumerate(names, start=1):
            if name not in queue.children and not queue.is_leaf:
                template = queue.template if depth == len(names) and path != RECOVERY_QUEUE else Template()
                made = QueueConfig(name, depth < len(names), quota=template.quota, policies=template.policies)
                self._add(made, queue).dynamic = True
            queue = queue.children.get(name, queue)
        if queue.path != path or not queue.is_leaf:
            return self.leaf_for(RECOVERY_QUEUE, {})
        if queue.dynamic and path != RECOVERY_QUEUE:
            quota = quota_from_tags(queue.config.quota, tags, self._own)
            queue.configure(replace(queue.config, quota=quota))
        return queue

    def enrol(self, application: Application) -> None:
        """Gives the application its accounts. It is tied to one group at most, for life."""
        lineage, user = application.queue.lineage, application.user
        application.group = application.group or _group_of(application)
        accounts: list[Account] = []
        for queue in lineage:
            limits = queue.config.limits
            own = [each for each in limits if user in each.users]
            if limit := next(iter(own or (each for each in limits if EVERYONE in each.users)), None):
                accounts.append(_sub_account(queue, f"user {user}", limit))
            if limit := next((each for each in limits if application.group in each.groups), None):
                accounts.append(_sub_account(queue, f"group {application.group}", limit))
            accounts.append(queue)
        for account in accounts:
            account.members += 1
        application.accounts = tuple(accounts)

    def disenrol(self, application: Application) -> None:
        for account in application.accounts:
            account.members -= 1
            if account.whose and not account.members:
                del self.by_path[account.path].sub_accounts[account.whose]
        application.accounts = ()

    def _add(self, config: QueueConfig, parent: Queue | None) -> Queue:
        queue = Queue(config, parent, next(self._serials))
        self.by_path[queue.path] = queue
        if parent:
            parent.children[config.name] = queue
        return queue

    def _configure(self, queue: Queue, config: QueueConfig) -> None:
        queue.configure(config)
        queue.dynamic = queue.draining = False
        for child in config.children:
            self._configure(queue.children.get(child.name) or self._add(child, queue), child)

    def _sweep(self, queue: Queue, draining_only: bool) -> None:
        for name, child in list(queue.children.items()):
            if not child.members and (
                child.draining or queue.is_leaf or (child.dynamic and not draining_only)
            ):
                del queue.children[name]
                for gone in child.subtree():
                    del self.by_path[gone.path]
            else:
                self._sweep(child, draining_only)


def _group_of(application: Application) -> str:
    groups = application.submission.applicant.groups
    for queue in application.queue.lineage:
        named = [group for limit in queue.config.limits for group in limit.groups]
        if group := next((each for each in named if each in groups or each == EVERYONE), ""):
            return group
    return ""


def _sub_account(queue: Queue, whose: str, limit: Limit) -> Account:
    account = queue.sub_accounts.get(whose)
    if account is None:
        account = queue.sub_accounts[whose] = Account(queue.path, whose)
        account.set_limit(limit.max)
        account.max_seats = limit.max_applications
    return account
