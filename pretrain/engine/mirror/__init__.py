"""A run's copy in an object store: `--mirror URL` writes it, and `--from URL` reads it."""
