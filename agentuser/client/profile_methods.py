"""The profile methods of `agentuser.api.Client`. `profiles.py` is slow to load, so it waits for a use."""

from collections.abc import Iterable
from contextlib import suppress

from agentuser.client.caller import FrontEndUser
from agentuser.client.connection import Requester
from agentuser.client.results import ProfileInfo, ProfileSummary
from agentuser.errors import Error
from agentuser.protocol.results import FromProfile


class ProfileMethods(Requester):
    def profiles(self) -> list[ProfileSummary]:
        """Every profile's name, description and source. One that cannot be read has an `error`."""
        from agentuser.client import profiles

        return profiles.summaries(FrontEndUser(self.owner))

    def profile(self, name: str) -> ProfileInfo:
        """A profile, with all that it includes."""
        from agentuser.client import profiles

        return profiles.describe(FrontEndUser(self.owner), name)

    def _from_profiles(self, wanted: Iterable[str]) -> list[FromProfile]:
        """What each run of an agent with these profiles gets. One that cannot be read stops its runs."""
        found: list[FromProfile] = []
        for name in wanted:
            with suppress(Error):
                profile = self.profile(name)
                given = [("host", host) for host in profile["hosts"]]
                given += [("port", str(port)) for port in profile["publish"]]
                given += [("token", f"{key['name']} at {', '.join(key['hosts'])}") for key in profile["keys"]]
                found += [{"kind": kind, "name": what, "profile": name} for kind, what in given]
        return found

    def _check_profiles(self, wanted: Iterable[str]) -> None:
        for name in wanted:
            self.profile(name)
