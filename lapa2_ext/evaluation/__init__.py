"""Measures of control and of quality that a model cannot win by reciting its prefix."""
