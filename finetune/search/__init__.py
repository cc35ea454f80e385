"""Scoring candidates, the index that holds their vectors, confidence, and `Ranker`."""
