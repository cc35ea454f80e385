"""Fine-tuning on the engine, and the fitting of a model's score and confidence that follows."""
