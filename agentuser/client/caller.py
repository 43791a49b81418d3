"""Whose home the front end looks in, and with whose rights."""

import os
import pwd


class Caller:
    """Inside `with`, root has only the rights of the owner that it acts for, who chose what is read."""

    def __init__(self, owner: str | None) -> None:
        uid = os.geteuid()
        name = None if uid else owner or os.environ.get("SUDO_USER")
        self._switch = None
        if name:
            from agentuser.monitor import owners

            found = owners.by_uid(owners.uid_of(name))
            uid, self._switch = found.uid, owners.AsOwner(found)
        self.is_switched = uid != os.geteuid()
        self.acts_for_another = self.is_switched and name != os.environ.get("SUDO_USER")
        try:
            self.home = os.path.realpath(pwd.getpwuid(uid).pw_dir)
        except KeyError:
            self.home = "/nonexistent"

    def __enter__(self) -> None:
        if self._switch:
            self._switch.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._switch:
            self._switch.__exit__()
