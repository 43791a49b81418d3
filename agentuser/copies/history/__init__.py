"""Who changed each path during a session, and what the tree would be without the agent's changes."""
