# For conversations. From scratch these are the defaults, and the rest follows the model's width and the run's length by
# the rules in pretrain/rules.py. With --init, they ask for the same objective and schedule.
data_kind: conversation
encoder: modernbert      # MEASURED together with the objective, at tiny size (docs/reference/benchmarks.md).
objectives: contrastive  # MEASURED: far ahead of the paper's objectives at equal tokens.
schedule: wsd            # CITED: arXiv 2405.18392.
dropout: 0.0             # CITED: transformers' ModernBertConfig. For many passes over a small corpus, give --dropout 0.1.
clip_norm: 1.0           # CITED: Devlin et al. 2019.

# Set when sharding, not here. Short pairs give more labels for the same tokens, so for a small budget:
#   polyenc shard ... --max-tokens 64 --vocab-size 8192
