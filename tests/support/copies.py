"""Looking at a tree as `undo` and `accept` promise to leave it."""

import os
import stat

from agentuser.store.places import Places


def contents(tree, skip=()):
    """Map each relative path to its mode and its bytes or target."""
    found = {}
    for folder, subfolders, files in os.walk(tree):
        subfolders[:] = [name for name in subfolders if name not in skip]
        for name in (*subfolders, *(name for name in files if name not in skip)):
            mode = os.lstat(path := f"{folder}/{name}").st_mode
            data = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    data = file.read()
            found[os.path.relpath(path, tree)] = stat.filemode(mode), data
    return found


def stored(user, kind="checkpoints"):
    """All the bytes on the user's shelves."""
    return b"".join(
        data for _, data in contents(Places(user.uid).snapshot_store(kind)).values() if type(data) is bytes
    )


def relative(items, tree, key=None):
    """Of a result's list: the paths, or with `key` each path's value."""
    if key:
        return {os.path.relpath(item["path"], tree): item[key] for item in items}
    return {os.path.relpath(item["path"] if isinstance(item, dict) else item, tree) for item in items}
