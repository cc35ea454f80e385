# The pre-training of Humeau et al. 2020 on Wikipedia and books: each sentence follows the one before, 150M pairs.
extends: reddit
data_kind: prose
