"""A running session: its supervisor, its files and its limits."""
