# Ubuntu V2 as in Humeau et al. 2020. The recipes of the paper's other tasks extend this one.
# A value without a mark is the paper's, or that of the models released with it for ConvAI2.
arch: poly
optimizer: adamax
lr: 5.0e-5
beta1: 0.9          # UNSTATED: torch's defaults.
beta2: 0.999
weight_decay: 0.0
clip_norm: 0.1
dropout: 0.1
schedule: plateau
plateau_factor: 0.4
valid_epochs: 0.5
valid_examples: null
patience: null
freeze_embeddings: false
shared_tower: false
lexical: false
passages: false
start_competes: false
# DEPARTURE: the released models multiply their outputs by 0.06, which suits only their weights. Here it is calibrated.
max_context_tokens: 360
max_candidate_tokens: 72

bi:
  global_batch_size: 256
  warmup_steps: 100
  epochs: 10
  reduction: mean
  hard_negatives: 0
poly:
  global_batch_size: 256
  warmup_steps: 100
  epochs: 8
  reduction: mean
  hard_negatives: 0
  code_range: 1.0
  codes: 64         # The paper also trains 16 and 360.
cross:
  global_batch_size: 16
  warmup_steps: 1000
  epochs: 12
  reduction: first
  drawn_negatives: 15
  hard_negatives: null  # All that the file supplies.
