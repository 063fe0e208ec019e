"""What a program can tell of a reply from its text: whether it keeps a rule, and is sound."""
