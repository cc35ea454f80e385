import pytest
from transformers import AutoConfig, AutoModelForMaskedLM

from polyenc.doctor.trial_data import write_conversations
from pretrain.model.encoder import set_dropout
from shards.shard_set import ShardSet
from tests.processes import polyenc


@pytest.fixture(scope="session")
def uneven_shards(made_once):
    """Most texts are short, and a few fill the 256 tokens."""
    text = made_once("uneven.jsonl", lambda path: write_conversations(path, 4000))
    return made_once("uneven", lambda out: polyenc("shard", text, "--out", out, "--vocab-size", 8000))


@pytest.fixture(scope="session")
def random_encoder(made_once, uneven_shards):
    """Gives a stock model of a kind. Its vocabulary has an odd size, as XLM-R's has."""

    def save(folder, kind, layers, width):
        tokenizer = ShardSet(str(uneven_shards)).tokenizer
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
        sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 4 * width}
        sizes |= {f"{name}_token_id": tokenizer.pad_id for name in ("pad", "cls", "sep", "bos", "eos")}
        config = AutoConfig.for_model(kind, vocab_size=tokenizer.size | 1, max_position_embeddings=514, **sizes)
        set_dropout(config, 0.1, 0.1)
        AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        tokenizer.save(folder)

    def encoder(kind, layers=2, width=128):
        return made_once(f"{kind}-{layers}-{width}", lambda folder: save(folder, kind, layers, width))

    return encoder
