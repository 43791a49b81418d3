"""Host grants and published ports, and a running session's network."""
