"""What makes a decode step quick in any loop, and leaves its results as they are."""
