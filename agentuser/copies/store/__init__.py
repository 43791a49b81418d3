"""Snapshots of a tree: taking, keeping and comparing them, and writing their files back."""
