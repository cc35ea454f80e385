"""The paper's models written plainly, on stock padded transformers and lists of token ids."""

import torch
from torch.nn.utils.rnn import pad_sequence


def outputs_of(tower, sequences, segments=None):
    ids = pad_sequence([torch.tensor(own) for own in sequences], True, tower.config.pad_token_id or 0)
    mask = pad_sequence([torch.ones(len(own), dtype=torch.long) for own in sequences], True)
    extra = {"token_type_ids": pad_sequence([torch.tensor(own) for own in segments], True)} if segments else {}
    hidden = tower(input_ids=ids, attention_mask=mask, **extra).last_hidden_state
    return [rows[: len(own)] for rows, own in zip(hidden, sequences, strict=True)]


def red(outputs, reduction, m):
    return {"first": outputs[0], "mean": outputs.mean(0), "mean-first": outputs[:m].mean(0)}[reduction]


def reduced(outputs, design):
    return red(outputs, design["reduction"], design["reduction_tokens"])


def context_vectors(outputs, design, codes):
    m = design["codes"]
    if design["code_kind"] == "learnt":
        return torch.stack([(outputs @ code).softmax(0) @ outputs for code in codes])
    return {"first": outputs[:m], "last": outputs[-m:], "last-and-first": torch.cat([outputs[:1], outputs[1:][-m:]])}[
        design["code_kind"]
    ]


def second_attention(vectors, candidates):
    attended = (candidates @ vectors.T).softmax(-1) @ vectors
    return (attended * candidates).sum(-1)


def bi(context, candidates, head, design):
    return torch.stack([reduced(context, design) @ reduced(own, design) for own in candidates])


def poly(context, candidates, head, design):
    vectors = context_vectors(context, design, head.get("codes"))
    return second_attention(vectors, torch.stack([reduced(own, design) for own in candidates]))


def cross(pairs, head, design):
    return torch.stack([reduced(own, design) for own in pairs]) @ head["weight"]


# Every row of `HEADS` needs one.
FORMULAS = {"bi": bi, "poly": poly, "cross": cross}


def dual_scores(towers, head, design, contexts, candidates):
    scale, formula = design["output_scale"], FORMULAS[design["arch"]]
    outputs = [scale * own for own in outputs_of(towers[-1], candidates)]
    return torch.stack([formula(scale * own, outputs, head, design) for own in outputs_of(towers[0], contexts)])


def cross_scores(tower, head, design, pairs, segments):
    outputs = [design["output_scale"] * own for own in outputs_of(tower, pairs, segments)]
    return FORMULAS[design["arch"]](outputs, head, design)
