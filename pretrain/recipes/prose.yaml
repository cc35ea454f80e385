# For books and articles: the settings of `dialogue`, in which each sentence finds the one that follows it.
# They were chosen on conversations, so here each is a GUESS.
# For shards made with --long-texts, --set objectives=mlm is the usual choice.
extends: dialogue
data_kind: prose
