"""A run on its device: the fast paths that it takes, the micro-batch that fits, and how long it will take."""
