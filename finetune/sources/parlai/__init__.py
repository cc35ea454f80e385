"""`polyenc import-parlai`: the models that were released with the paper, as ours. ParlAI itself is not needed."""
