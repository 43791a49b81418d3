"""Checkpoints, and taking a session's changes back."""
