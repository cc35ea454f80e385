"""sentence-transformers, set up as its manual advises for pairs, on the examples and limits that polyenc gets."""

import tempfile

from datasets import Dataset
from sentence_transformers import (
    MultiVectorEncoder,
    MultiVectorEncoderTrainer,
    MultiVectorEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.matrix_library import give_peers_our_matrix_library

# For each kind of model: its trainer, that one's settings, and the loss.
TRAINING = {
    SentenceTransformer: (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
        MultipleNegativesRankingLoss,
    ),
    MultiVectorEncoder: (
        MultiVectorEncoderTrainer,
        MultiVectorEncoderTrainingArguments,
        MultiVectorMultipleNegativesRankingLoss,
    ),
}


def load(init, max_tokens, model_class=SentenceTransformer, **options):
    give_peers_our_matrix_library()
    model = model_class(str(init), device=None, **options)
    model.max_seq_length = max_tokens + 2
    model.tokenizer.truncation_side = "left"  # A context keeps its end.
    return model


def joined(model, turns):
    return f" {model.tokenizer.sep_token} ".join(turns)


def trainer(model, examples, negatives=0, scale=20.0, callbacks=(), **arguments):
    columns = {
        "anchor": [joined(model, example.context) for example in examples],
        "positive": [example.responses[0] for example in examples],
        **{f"negative_{k}": [example.negatives[k] for example in examples] for k in range(negatives)},
    }
    trainer_class, settings_class, loss_class = TRAINING[type(model)]
    settings = settings_class(
        tempfile.gettempdir(),
        batch_sampler="no_duplicates",
        weight_decay=0.01,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **arguments,
    )
    loss = loss_class(model, scale=scale)
    return trainer_class(model, settings, Dataset.from_dict(columns), loss=loss, callbacks=list(callbacks))
