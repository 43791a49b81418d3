"""The kinds of guard.

A guard is the record of a path inside a grant that needs special care, such as a closed or a protected file.
Walks find them, and a session's mounts are planned from them.
"""

# Covered in a session, so that nothing shows through:
PRIVATE = "private"  # owner-only
SECRET = "secret"  # by name or location
SOCKET = "socket"  # or a FIFO, or a device
MOUNT = "mount"  # a bind mount of the grant would show what lies beneath it
CROWDED = "crowded"  # a folder that would need more guards than the limit
RENAMED = "renamed"  # by a session, before any walk had checked its name
COVERED = frozenset({PRIVATE, SECRET, RENAMED, SOCKET, MOUNT, CROWDED})

# Read-only in a session:
PROTECTED = "protected"  # runs as the owner
LINKED = "linked"  # writable by all, and has a hard link outside the tree
READ_ONLY = frozenset({PROTECTED, LINKED})

# Writable again, inside a protected folder:
UNPROTECTED = "unprotected"

MOUNTED = COVERED | READ_ONLY | {UNPROTECTED}

# Only remembered:
WATCHED = "watched"  # runs as the owner, but git must be able to replace it, so its content is checked
REWRITABLE = "rewritable"  # likewise, and git must be able to write it in place
WITHHELD = "withheld"  # an agent's version of a protected file, which the owner's programs cannot read
SEARCHED = "searched"  # needs a cover if it comes to hold a token or, being owner-only, anything
GIT = "git"  # a git folder of the owner's
MADE = "made"  # would be closed, had the agent not made it itself
BUILD = "build"  # `review` says when it changes
NAMED = "named"  # a git setting or a protected symlink points here, whether or not it exists
DOTENV = "dotenv"  # a secret that reads as a comment, so that the programs which load it start
SUBSTITUTE = "substitute"  # NAME.agent, which a session sees in the place of a closed NAME
DISARMED = "disarmed"
INNER = "inner"  # a grant or deny inside another: when the owner replaces it, its mount must be made anew

DISARMED_SUFFIX = ".disarmed"
# The name that a protected file's copy has until it takes the file's place: a random part, and a tag.
COPY_GLOB = f".{'[0-9a-f]' * 12}.{'[0-9a-f]' * 8}{DISARMED_SUFFIX}"

SUBSTITUTE_SUFFIX = ".agent"
# What a closed dotenv file reads as, if it has no substitute.
DOTENV_COMMENT = (
    b"# closed by agentuser: the owner can give you other values in a file NAME.agent beside this one\n"
)

CHECKED_BY_CONTENT = frozenset({WATCHED, REWRITABLE})
# No session's view depends on these:
UNSEEN = CHECKED_BY_CONTENT | {WITHHELD, SEARCHED, BUILD, DISARMED}

WHY_CLOSED = {
    PRIVATE: "only its owner may read it",
    SECRET: "it holds secrets, going by its name or place",
    RENAMED: "an agent renamed it as soon as you had made it, so it may be a secret",
    SOCKET: "it is a socket, FIFO or device",
    MOUNT: "it is another mount",
    CROWDED: "it holds more closed and protected files than a session can list one by one",
}
