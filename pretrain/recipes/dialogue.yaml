# For conversations. From scratch these are the defaults, and the rest follows the model's width and the run's length by
# the rules in pretrain/rules.py. With --init, they ask for the same objective and schedule.
data_kind: conversation
encoder: modernbert      # MEASURED at tiny size, together with the objective.
objectives: contrastive  # MEASURED: at tiny size, ahead of the paper's objectives with a fourteenth of their tokens.
schedule: wsd            # CITED: arXiv 2405.18392.
dropout: 0.0             # CITED: transformers' ModernBertConfig. For many passes over a small corpus, give --dropout 0.1.
clip_norm: 1.0           # CITED: transformers' Trainer.

# Set when sharding, not here. Short pairs give more labels for the same tokens, so for a small budget:
#   polyenc shard ... --max-tokens 64 --vocab-size 8192
