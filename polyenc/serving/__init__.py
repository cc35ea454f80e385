"""`polyenc serve`: ranking over HTTP."""
