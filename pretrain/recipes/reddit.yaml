# The pre-training of Humeau et al. 2020 on Reddit: each comment follows its context, 174M pairs.
# A value without a mark is the paper's.
data_kind: conversation
encoder: bert
size: base
objectives: alternate
mask_share: 0.15
dropout: 0.1

optimizer: adam
lr: 2.0e-4
beta1: 0.9
beta2: 0.98
weight_decay: 0.0
schedule: inverse_sqrt
epsilon: 1.0e-8     # UNSTATED: torch's default.
warmup_steps: 4000  # UNSTATED: as in XLM, the code base that the authors used.
clip_norm: 5.0      # UNSTATED: as in XLM.

# UNSTATED: the paper gives 32,000 tokens a batch, and does not say whether that is for each of its 32 GPUs.
# This reads it as the whole batch. For the other reading: --global-batch-tokens 1024000.
global_batch_tokens: 32000

# The paper trained for 14 days, and gives no number of steps. The run ends at whichever comes first.
max_hours: 336
steps: 2000000      # UNSTATED: 14 days at 0.6 s a step.

# Set when sharding, not here:
# UNSTATED: the longest pair; `polyenc shard` keeps 256 tokens.
# DEPARTURE: the vocabulary is lower-cased byte-level BPE trained on your corpus, not the released models' own.
