"""Taking a session's changes back, and freeing the checkpoints that are too old for that."""
