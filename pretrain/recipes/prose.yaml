# For books and articles: the settings of `dialogue`, in which each sentence finds the one that follows it.
# For shards made with --long-texts, add --set objectives=mlm.
extends: dialogue
data_kind: prose
