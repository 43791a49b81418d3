"""Files that run as the owner: hearing of them, knowing the owner's versions, setting an agent's aside."""
