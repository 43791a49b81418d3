"""Agents: their accounts, their processes and their exposure."""
