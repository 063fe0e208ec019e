"""Three related systems, each with the bias of LaPA²: LAAM, CoCon and Transformer-XL."""
