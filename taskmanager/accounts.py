"""Finds a submitter's account in the node's own databases, which may be slow or down."""

import asyncio
import os
import pwd
import threading
from concurrent.futures import Future
from typing import Final

from slotyard.errors import Refused
from taskmanager.keeper.messages import Account

_PATIENCE_SECONDS: Final = 30.0
_MOST_AT_ONCE: Final = 64


class Accounts:
    def __init__(self, allow_root: bool, patience: float = _PATIENCE_SECONDS) -> None:
        self._allow_root = allow_root
        self._patience = patience
        self._pending: dict[str, Future[Account | None]] = {}

    async def find(self, user: str) -> Account:
        """Raises Refused, with a message for that user."""
        try:
            async with asyncio.timeout(self._patience):
                account = await asyncio.wrap_future(self._ask(user))
        except TimeoutError:
            raise Refused(
                f"its user database did not answer for {user!r} within {self._patience:g} s\n"
                "ask an admin to check the node's name service"
            ) from None
        if account is None:
            raise Refused(
                f"it runs tasks as their submitters, and user {user!r} has no account there\n"
                "ask an admin for one, or keep to other nodes with --require"
            )
        if account.uid == 0 and not self._allow_root:
            raise Refused(
                f"user {user!r} has uid 0 there, and it runs no task as root\n"
                "submit with the token of an ordinary user, or start its TaskManager with --allow-root"
            )
        return account

    def _ask(self, user: str) -> Future[Account | None]:
        """A look-up cannot be interrupted. So each has a thread that no other work or exit awaits."""
        self._pending = {name: answer for name, answer in self._pending.items() if not answer.done()}
        if user not in self._pending:
            if len(self._pending) >= _MOST_AT_ONCE:
                raise Refused(f"its user database has yet to answer for {_MOST_AT_ONCE} other users")
            answer = self._pending[user] = Future()
            answer.set_running_or_notify_cancel()  # One waiter that gives up must not cancel it for the rest.
            threading.Thread(target=_answer, args=(user, answer), name="account", daemon=True).start()
        return self._pending[user]


def _answer(user: str, answer: Future[Account | None]) -> None:
    try:
        entry = pwd.getpwnam(user)
        groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    except (KeyError, ValueError):
        answer.set_result(None)
    except OSError as error:
        answer.set_exception(error)
    else:
        name, home = os.fsencode(entry.pw_name), os.fsencode(entry.pw_dir)
        answer.set_result(Account(name, entry.pw_uid, entry.pw_gid, groups, home))
