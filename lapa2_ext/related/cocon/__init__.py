"""CoCon (Chan et al. 2021): one trained block that steers a frozen model with any text."""
