"""`lapa2 train`: one file for each thing that it trains."""
