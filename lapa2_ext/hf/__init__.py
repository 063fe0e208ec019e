"""All that touches the internals of transformers."""
