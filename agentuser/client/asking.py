"""The methods of `agentuser.api.Client` that answer agents' requests."""

from agentuser.client.connection import Requester
from agentuser.model import units
from agentuser.protocol.asking import ApproveResult, RequestInfo
from agentuser.protocol.requests import Approve, ListRequests


class AskingMethods(Requester):
    def requests(self, agent: str | None = None) -> list[RequestInfo]:
        """What running sessions have asked for, or were refused, each with an `id`."""
        return self._ask(ListRequests(agent))["requests"]

    def approve(
        self,
        request: int,
        *,
        deny: bool = False,
        for_session: bool = False,
        ttl: units.Duration | None = None,
    ) -> ApproveResult:
        """Grant the request with that id, for good unless `for_session` or `ttl` says otherwise."""
        seconds = None if ttl is None else units.parse_duration(ttl)
        return self._ask(Approve(id=request, deny=deny, for_session=for_session, ttl=seconds))
