"""Hearing which folders of the granted trees change while a session runs."""

import errno
import os
from collections.abc import Callable

from agentuser.grants import survey
from agentuser.grants.walker import Folder
from agentuser.linux import inotify
from agentuser.model import names


class Changes:
    """The service has the owner's effective uid, so its watches count against the owner's limit alone."""

    def __init__(self, on_limit: Callable[[], object]) -> None:
        self.on_limit = on_limit
        self.queue: int | None = None  # None once the kernel's limit is reached: then every look is a survey
        self._paths: dict[int, str] = {}
        self._roots: set[str] = set()
        try:
            self.queue = inotify.start()
        except OSError:
            on_limit()

    def events(self) -> set[str]:
        """The folders that had events since the last call."""
        numbers = set() if self.queue is None else inotify.changed(self.queue)
        if inotify.OVERFLOW in numbers:
            self._roots.clear()
        return {self._paths[number] for number in numbers if number in self._paths}

    def changed(self, root: str, events: set[str], since: float) -> set[str]:
        """The folders of a tree that need a look. New ones are watched from now on."""

        def file_changed(_: Folder, entry: os.DirEntry[str]) -> bool:
            return survey.newer(entry.stat(follow_symlinks=False).st_ctime, since)

        if self.queue is None or root not in self._roots:
            self._roots.add(root)
            return survey.changed_folders(root, since, on_folder=self._watch_all, on_file=file_changed)
        changed = {path for path in events if names.inside(path, root)}

        def on_folder(folder: Folder) -> bool:
            if is_new := self._watch(folder):
                changed.add(folder.path)
            return is_new or folder.path == start

        for start in sorted(changed):
            survey.changed_folders(start, since, on_folder=on_folder)
        return changed

    def _watch_all(self, folder: Folder) -> bool:
        self._watch(folder)
        return True

    def _watch(self, folder: Folder) -> bool:
        """Whether the folder is new, or has moved."""
        if self.queue is None:
            return True
        try:
            number = inotify.watch(self.queue, folder.fd)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                os.close(self.queue)  # the owner's editor needs watches too
                self.queue = None
                self.on_limit()
            return True
        is_new = self._paths.get(number) != folder.path
        self._paths[number] = folder.path
        return is_new
