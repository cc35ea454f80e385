"""The encoders, and how they run on packed texts."""
