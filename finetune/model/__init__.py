"""Towers, heads and the text format: from texts to vectors and scores."""
