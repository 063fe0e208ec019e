"""Learns which heads of a model make a rule hold, from examples that need no labels."""
