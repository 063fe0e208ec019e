"""From a batch's spans to one layer's attention. It imports nothing from transformers."""
