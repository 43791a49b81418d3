"""What an agent may ask for in a session: a host, a path, or a commit's signature."""
