"""Tests on the null GPU, which `make test-cuda` runs."""
