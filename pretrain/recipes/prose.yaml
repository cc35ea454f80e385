# For books and articles: the settings of `dialogue`, in which each sentence finds the one that follows it.
# They were chosen on conversations, so here each is a GUESS.
data_kind: prose
objectives: contrastive  # GUESS. For shards made with --long-texts, --set objectives=mlm is the usual choice.
encoder: modernbert      # GUESS: it led BERT in one trial, by about the interval.

schedule: wsd            # GUESS: published as equal to cosine, and a run can be made longer before its decay.
dropout: 0.0             # GUESS: a few passes over a corpus do not overfit. For many passes, give --dropout 0.1.
clip_norm: 1.0           # GUESS: the usual value.

# The learning rate follows the width, and the warm-up the length.
# A batch's pairs are each other's negatives, so a larger model gets more of them.
tiny:
  global_batch_tokens: 4096    # GUESS
  embedding_std: 0.1           # GUESS: measured on conversations.
  epsilon: 1.0e-5              # GUESS: likewise.
mini:
  global_batch_tokens: 8192    # GUESS
  embedding_std: 0.07          # GUESS: as tiny's, over the square root of the width.
small:
  global_batch_tokens: 16384   # GUESS
  embedding_std: 0.05          # GUESS
base:
  global_batch_tokens: 65536   # GUESS. On several GPUs, raise it to about 32,000 for each.
  mask_share: 0.3              # GUESS: a falling share is published to learn sooner (arXiv 2305.15096).
  final_mask_share: 0.15       # GUESS
large:
  global_batch_tokens: 131072  # GUESS
  mask_share: 0.3              # GUESS
  final_mask_share: 0.15       # GUESS
