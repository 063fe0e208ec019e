"""From requests to texts and scores: the decode loop, its KV cache and its sampling."""
