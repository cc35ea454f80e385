# DSTC7 track 1 as in Humeau et al. 2020.
extends: ubuntu
augment: true
cross:
  hard_negatives: 15  # UNSTATED: drawn again each epoch from the 99 that the file supplies.
