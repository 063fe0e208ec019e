"""The OpenAI server on our own engine, which starts on any machine."""
