"""`polyenc doctor`: whether this machine or allocation can train, and how fast."""
