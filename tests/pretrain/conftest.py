from functools import cache

import pytest
import torch
from transformers import BertConfig, BertForPreTraining

from shards.shard_set import ShardSet
from tests.pretrain import plain
from tests.pretrain.runs import KEYS, settings


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def toy_bert(tmp_path_factory, small_shards):
    """A stock BERT that steps in milliseconds. Few of its sizes divide by 2, 3 or 64."""
    folder, tokenizer = tmp_path_factory.mktemp("toy"), ShardSet(str(small_shards)).tokenizer
    config = BertConfig(
        vocab_size=tokenizer.size | 1,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=47,
        max_position_embeddings=49,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    BertForPreTraining(config).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="session")
def command(small_shards, toy_bert):
    def words(out, steps, **keys):
        return ["pretrain", "--data", small_shards, "--init", toy_bert, "--out", out, *settings(steps=steps, **keys)]

    return words


@pytest.fixture(scope="session")
def reference(small_shards, toy_bert):
    """The steps that plain PyTorch takes where `command` is given the same keys."""
    return cache(lambda steps, **keys: plain.train(toy_bert, small_shards, steps, {**KEYS, **keys}))
