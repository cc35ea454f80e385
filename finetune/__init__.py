"""From task files and a starting model to a ranker, its metrics and its index."""
