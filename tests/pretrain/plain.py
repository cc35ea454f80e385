"""Pre-training in plain PyTorch on a stock, padded `BertForPreTraining`: what the tuned path must equal."""

from dataclasses import dataclass
from functools import partial
from itertools import permutations
from unittest.mock import patch

import torch
from torch.nn.functional import cross_entropy
from transformers import BertForPreTraining

from shards.shard_set import ShardSet
from shards.stream.batches import NOT_MASKED, PairStream
from tests.pretrain.outside_rows import adagrad, sgd


def padded(row, lengths, value=0):
    parts = torch.as_tensor(row).long().split(list(lengths))
    return torch.nn.utils.rnn.pad_sequence(list(parts), batch_first=True, padding_value=value)


def reference_outputs(model, batch):
    return model(
        input_ids=padded(batch.tokens, batch.lengths),
        token_type_ids=padded(batch.segments, batch.lengths),
        attention_mask=padded(torch.ones(len(batch.tokens)), batch.lengths),
    )


def reference_losses(model, batch):
    """The mean MLM loss, which is NaN without masks, and the mean next-prediction loss."""
    outputs, targets = reference_outputs(model, batch), padded(batch.targets, batch.lengths, NOT_MASKED)
    return (
        cross_entropy(outputs.prediction_logits.flatten(0, 1), targets.flatten()),
        cross_entropy(outputs.seq_relationship_logits, torch.as_tensor(batch.is_false).long()),
    )


def texts_apart(batch, sep):
    """The inputs and the labels as (tokens, targets), for a tokenizer whose pairs are [S] input [S] [S] label [S]."""
    inputs, labels, start = [], [], 0
    for length in batch.lengths:
        tokens, targets = (row[start : start + length].tolist() for row in (batch.tokens, batch.targets))
        cut = tokens.index(sep, 1) + 1
        inputs.append((tokens[:cut], targets[:cut]))
        labels.append((tokens[cut:], targets[cut:]))
        start += length
    return inputs, labels


def contrastive_losses(model, batch, sep):
    """The mean MLM loss, the mean contrastive loss and its accuracy, with each text encoded alone."""
    vectors, originals, logits, wanted = [], [], [], []
    for tokens, targets in (text for side in texts_apart(batch, sep) for text in side):
        ids = torch.tensor([tokens])
        vectors.append(model.base_model(ids).last_hidden_state[0].mean(0))
        originals.append([t if target == NOT_MASKED else target for t, target in zip(tokens, targets, strict=True)])
        logits.append(model(ids)[0][0])
        wanted += targets
    pairs = len(batch.lengths)
    inputs, labels = torch.stack(vectors).split(pairs)
    scores = 20 * torch.cosine_similarity(inputs[:, None], labels[None], dim=-1)
    for one, other in permutations(range(pairs), 2):
        if originals[one] == originals[other] or originals[pairs + one] == originals[pairs + other]:
            scores[one, other] = -torch.inf
    right = torch.arange(pairs)
    is_itself = torch.tensor([[text == label for label in originals[pairs:]] for text in originals[:pairs]])
    scores = scores.masked_fill(is_itself.fill_diagonal_(False), -torch.inf)
    return (
        cross_entropy(torch.cat(logits), torch.tensor(wanted)),
        (cross_entropy(scores, right) + cross_entropy(scores.T, right)) / 2,
        (scores.argmax(1) == right).float().mean(),
    )


def step_loss(model, stream, step, objectives, sep):
    if objectives == "contrastive":
        return sum(contrastive_losses(model, stream.batch(step - 1, false_labels=False), sep)[:2])
    mlm, next_ = {"joint": (1, 1), "mlm": (1, 0), "next": (0, 1), "alternate": (step % 2, 1 - step % 2)}[objectives]
    losses = reference_losses(model, stream.batch(step - 1, masks=bool(mlm), false_labels=bool(next_)))
    return sum(part for part, used in zip(losses, (mlm, next_), strict=True) if used)


@dataclass
class Step:
    loss: float
    lr: float
    grad_norm: float
    # As a checkpoint names them: weight/NAME, exp_avg/NAME and so on.
    state: dict


class MuonAndAdamW:
    """torch's own two, with Muon's products in fp32."""

    def __init__(self, groups, matrices, lr, **options):
        others = [group | {"params": [p for p in group["params"] if p not in matrices]} for group in groups]
        self.adam = torch.optim.AdamW(others, lr, **options)
        self.muon = torch.optim.Muon(list(matrices), lr, groups[0]["weight_decay"], adjust_lr_fn="match_rms_adamw")
        self.param_groups = self.adam.param_groups + self.muon.param_groups

    def step(self):
        self.adam.step()
        with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()
        momenta = {p: state["momentum_buffer"] for p, state in self.muon.state.items()}
        self.state = self.adam.state | {p: {"exp_avg": mean, "exp_avg_sq": 0 * mean} for p, mean in momenta.items()}


def train(init, shards, steps, keys):
    """`keys` are a recipe's, with dropout off and the inverse square root."""
    model = BertForPreTraining.from_pretrained(init, attn_implementation="eager").eval()
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for p in named.values() if p.ndim == 2], "weight_decay": keys["weight_decay"]},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0},
    ]
    muon = partial(MuonAndAdamW, matrices={p for name, p in named.items() if ".layer." in name and p.ndim == 2})
    kinds = {"adam": torch.optim.AdamW, "adamax": torch.optim.Adamax, "muon": muon, "sgd": sgd, "adagrad": adagrad}
    optimizer = kinds[keys["optimizer"]](
        groups, lr=keys["lr"], betas=(keys["beta1"], keys["beta2"]), eps=keys["epsilon"]
    )
    cut_apart, history = keys["objectives"] == "contrastive", []
    stream = PairStream([ShardSet(str(shards))], keys["global_batch_tokens"], seed=0, cut_apart=cut_apart)
    sep = ShardSet(str(shards)).tokenizer.special_tokens.prefix[0]
    for step in range(1, steps + 1):
        loss = step_loss(model, stream, step, keys["objectives"], sep)
        for parameter in named.values():
            parameter.grad = torch.zeros_like(parameter)  # Under DeepSpeed, momentum moves an unused head too.
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(named.values(), keys["clip_norm"] or float("inf"))
        rate = keys["lr"] * min(step / keys["warmup_steps"], (keys["warmup_steps"] / step) ** 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        state = {
            f"{part}/{name}": value.detach().clone()
            for name, parameter in named.items()
            for part, value in {"weight": parameter, **optimizer.state[parameter]}.items()
            if part != "step"
        }
        history.append(Step(loss.item(), rate, norm.item(), state))
    return history
