"""How far a run has come, and whether its loss is healthy."""
