"""Learns which heads of a model make a rule hold, from lessons that need no labels."""
