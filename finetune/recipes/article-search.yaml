# Wikipedia article search as in Humeau et al. 2020.
extends: ubuntu
max_context_tokens: 72     # UNSTATED: the limits are swapped, since here the candidate is the long text.
max_candidate_tokens: 360
candidate_count: 10001
cross:
  candidate_count: 20  # DEPARTURE: 10,001 passes for each example would take far longer than the training.
