"""Fine-tuning speed: polyenc's bi-encoder against sentence-transformers, and its poly-encoder against its bi-encoder.

All train the same encoder on pairs of one file, with in-batch negatives, dropout, the paper's limits of 360 and 72
tokens, and equal precision and threads.
"""

import itertools
from contextlib import ExitStack

from benchmarks.accuracy import BERT_TINY
from benchmarks.contenders import contender, one_device, per_second, polyenc_loop, race
from finetune.data.examples import Example, TaskOptions
from finetune.data.readers import read_examples
from finetune.data.readers.pairs import write_native
from polyenc_core.console import format_bytes, say, show_table
from polyenc_core.processes import usable_cores
from pretrain.architecture import HEAD_WIDTH
from pretrain.config import SIZES
from pretrain.model.locating import locate_model

CONTEXT_TOKENS = 360
PEER = "sentence-transformers"


def peer_loop(gate, init, examples, batch):
    import torch
    from transformers import TrainerCallback

    from benchmarks import sentence_peer

    class Pause(TrainerCallback):
        def on_train_begin(self, *_, **__):
            gate.between_steps()

        def on_step_end(self, *_, **__):
            gate.between_steps()

    def count(_, inputs):
        gate.turn.tokens += inputs[0]["attention_mask"].sum()  # A tensor, so that a GPU need not wait.

    model, on_gpu = sentence_peer.load(init, CONTEXT_TOKENS), torch.cuda.is_available()
    model.register_forward_pre_hook(count)
    options = {"per_device_train_batch_size": batch, "bf16": on_gpu, "tf32": on_gpu or None, "num_train_epochs": 100}
    sentence_peer.trainer(model, examples, callbacks=[Pause()], dataloader_num_workers=1, **options).train()


def write_encoder(folder, size):
    """Times do not depend on the weights."""
    from transformers import AutoTokenizer, BertConfig, BertModel

    layers, width = SIZES[size]
    shape = {"num_hidden_layers": layers, "num_attention_heads": width // HEAD_WIDTH, "intermediate_size": 4 * width}
    BertModel(BertConfig(hidden_size=width, **shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(locate_model(BERT_TINY, weights=False)).save_pretrained(folder)


def finetuning(args, device, folder):
    on_gpu = device.type == "cuda"
    size = args.size or ("base" if on_gpu else "small")
    batch, steps = args.batch or (128 if on_gpu else 32), args.steps or (20 if on_gpu else 1)
    examples = list(itertools.islice(read_examples(args.train, TaskOptions()), 10_000))
    options = {"threads": usable_cores(), "env": one_device()}
    with ExitStack() as stack:
        write_encoder(folder / "init", size)
        write_native(examples, folder / "train.jsonl")
        write_native([Example(["yes?"], ["yes"], ["no"])], folder / "valid.jsonl")
        words = ["finetune", "--train", folder / "train.jsonl", "--valid", folder / "valid.jsonl"]
        words += ["--init", folder / "init", "--global-batch-size", batch, "--steps", 10**6]
        words += ["--max-context-tokens", CONTEXT_TOKENS, "--set=hard_negatives=0", "--set=valid_epochs=1000"]
        words += ["--dropout", 0.1, "--set=freeze_embeddings=false"]
        contenders = {
            name: stack.enter_context(contender(polyenc_loop, [*words, *own, "--out", folder / name], **options))
            for name, own in {"bi": ["--arch", "bi"], "poly 64": ["--codes", 64]}.items()
        }
        contenders[PEER] = stack.enter_context(contender(peer_loop, folder / "init", examples, batch, **options))
        turns = race(contenders, args.rounds, steps)
    rates = {name: per_second(own) for name, own in turns.items()}
    say(f"\nBERT-{size}, batches of {batch}, {len(turns[PEER]) * steps} steps each.")
    show_table(
        [(name, round(rates[name]), format_bytes(own[-1].peak_bytes)) for name, own in turns.items()],
        ("contender", "tokens/s", "peak memory"),
    )
    return [
        (f"Bi-encoder speed against {PEER}", f"{rates['bi'] / rates[PEER]:.2f} times"),
        ("A poly-64 step against a bi-encoder's", f"{rates['bi'] / rates['poly 64']:.2f} times the time"),
    ]
