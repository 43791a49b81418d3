"""Drafts: a session works on a copy, and `accept` brings the work into the project."""
