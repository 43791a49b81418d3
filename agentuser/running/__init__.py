"""A running session as the other packages reach it: its control socket, its files and its mounts."""
