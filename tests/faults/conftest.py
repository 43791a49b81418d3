import pytest

from agentuser.api import Client
from support import steps


@pytest.fixture
def client(alice):
    """Root acting for alice: a quick way to set a scene, which is never stepped."""
    return Client(owner=alice.name)


@pytest.fixture
def stepped(installed):
    """stepped(user, *args) starts a command that waits before each of its steps."""
    with steps.hook_installed():
        yield steps.Stepped


@pytest.fixture
def stride(request):
    """A sweep tries every step under --full, and otherwise a sample of them."""
    return request.config.getoption("--stride") or (1 if request.config.getoption("--full") else 13)
