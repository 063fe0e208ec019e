"""From prompts to texts."""
