"""`compare`: the same prompts under several settings, and what to make of the results."""
