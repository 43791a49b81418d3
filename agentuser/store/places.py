"""Where one owner's service keeps its files. The monitor makes both folders, for the service's own uid."""

from agentuser import layout

DRAFT_BOX, DRAFT_TREE = "box", "tree"  # a draft's files are in box/tree in its snapshot store


class Places:
    def __init__(self, owner: int) -> None:
        self.state = f"{layout.OWNERS_DIR}/{owner}/state.db"
        self.run = f"{layout.OWNERS_RUN_DIR}/{owner}"
        self.renames = f"{self.run}/renames"  # see `tree/renames.py`

    def opened_files(self, agent: int) -> str:
        return f"{self.state.rpartition('/')[0]}/opened-{agent}"

    def snapshot_store(self, name: str) -> str:
        """The folder of one snapshot store. See `copies/store/snapshot_store.py`."""
        return f"{self.state.rpartition('/')[0]}/{name}"

    def output(self, session: int) -> str:
        """Of a detached session. It outlasts the session."""
        return f"{self.run}/output-{session}"

    def session(self, number: int) -> str:
        return f"{self.run}/session-{number}"
