"""agentuser-steps: the process that notes who changes what while a session runs."""
