"""Run each AI agent as its own throwaway Unix user."""

__version__ = "0.2.0"
