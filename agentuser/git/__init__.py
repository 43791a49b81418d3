"""All that knows git: its folders, config, index and refs, and an agent's private copies of them."""
