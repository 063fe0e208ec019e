"""A bias inside a transformers model."""
