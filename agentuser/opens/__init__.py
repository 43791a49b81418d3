"""agentuser-open: the process that allows or denies each open of a granted file in a session."""
