"""The user, folder and variables that come with each call, as they would with a command."""

from __future__ import annotations

import functools
import grp
import os
import pwd
from typing import Any, NamedTuple

from .host import Refusal

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


class Caller:
    def __init__(self, request: Any) -> None:
        self.user: str = request["user"] or ""
        home = home_of(self.user)
        self.folder: str = os.path.join(home, request["folder"] or "")
        # A clone has another.
        self.sandbox: str = request["sandbox"]
        self.env: dict[str, str] = {"HOME": home, **request["env"]}
        # pip puts a user's programs there.
        own_programs = os.path.join(home, ".local/bin")
        self.env["PATH"] = f"{self.env.get('PATH', DEFAULT_PATH)}:{own_programs}"


@functools.cache
def home_of(spec: str) -> str:
    return look_up(spec).home


def look_up(spec: str) -> Account:
    """`spec` is `USER[:GROUP]`, each a name or a number. A number needs no entry."""
    user, _, group = spec.partition(":")
    user = user or "0"
    try:
        entry = pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
        groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
        account = Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)
    except KeyError:
        if not user.isdigit():
            raise Refusal(f"the sandbox has no user {user}") from None
        account = Account(int(user), 0, [], "/")
    if not group:
        return account
    try:
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise Refusal(f"the sandbox has no group {group}") from None
    return account._replace(gid=gid, groups=[gid])
