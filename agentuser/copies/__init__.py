"""Checkpoints and drafts: seeing what a session did, putting it back, and taking it."""
