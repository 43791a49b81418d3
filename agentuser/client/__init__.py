"""The caller's side of a request: starting the monitor, asking the service, and relaying a session."""
