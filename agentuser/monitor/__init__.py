"""All that runs as root in use. docs/security.md gives an order in which to read it."""
