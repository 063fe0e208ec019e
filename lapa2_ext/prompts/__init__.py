"""From a prompt and a `Steering` to a `Request`. It needs a tokenizer, and never a model."""
