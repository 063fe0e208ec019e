"""Transformer-XL (Dai et al. 2019) on bytes: context past a fixed window."""
