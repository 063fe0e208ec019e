"""What the commands run: records with their steering, and long runs that can be resumed."""
