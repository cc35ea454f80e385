"""Fitting a run to its device: the fast paths that it takes, and the micro-batch that its memory holds."""
