"""Pre-training: the encoders, their objectives and their export. `engine` is the loop that fine-tuning shares."""
