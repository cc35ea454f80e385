"""The paper's models written plainly, on Hugging Face's own padded models and lists of token ids."""

import torch
from torch.nn.utils.rnn import pad_sequence


def outputs_of(tower, sequences, segments=None):
    ids = pad_sequence([torch.tensor(own) for own in sequences], True, tower.config.pad_token_id or 0)
    mask = pad_sequence([torch.ones(len(own), dtype=torch.long) for own in sequences], True)
    extra = {"token_type_ids": pad_sequence([torch.tensor(own) for own in segments], True)} if segments else {}
    hidden = tower(input_ids=ids, attention_mask=mask, **extra).last_hidden_state
    return [rows[: len(own)] for rows, own in zip(hidden, sequences, strict=True)]


def red(outputs, reduction, m):
    reductions = {
        "first": outputs[0],
        "mean": outputs.mean(0),
        "mean-first": outputs[:m].mean(0),
        "max": outputs.amax(0),
    }
    return reductions[reduction]


def reduced(outputs, head_config):
    return torch.cat(
        [red(outputs, own, head_config["reduction_tokens"]) for own in head_config["reduction"].split("+")]
    )


def after_modules(vectors, head, head_config):
    """For at most one module, a Dense with tanh."""
    scale = head_config["output_scale"]
    if head_config.get("modules"):
        vectors = scale * torch.tanh(vectors / scale @ head["module_0_weight"].T + head["module_0_bias"])
    return scale * vectors / vectors.norm(dim=-1, keepdim=True) if head_config.get("normalize") else vectors


def text_vectors(texts, head, head_config):
    return after_modules(torch.stack([reduced(own, head_config) for own in texts]), head, head_config)


def context_vectors(outputs, head_config, codes):
    m = head_config["codes"]
    if head_config["code_kind"] == "learnt":
        return torch.stack([(outputs @ code).softmax(0) @ outputs for code in codes])
    return {"first": outputs[:m], "last": outputs[-m:], "last-and-first": torch.cat([outputs[:1], outputs[1:][-m:]])}[
        head_config["code_kind"]
    ]


def second_attention(vectors, candidates):
    attended = (candidates @ vectors.T).softmax(-1) @ vectors
    return (attended * candidates).sum(-1)


def bi(context, candidates, head, head_config):
    return text_vectors(candidates, head, head_config) @ text_vectors([context], head, head_config)[0]


def turns(context, candidates, head, head_config):
    """`context` has the outputs of each turn."""
    weights = head_config.get("turn_weights") or [1, 0.25, 0.167, 0.125]
    return sum(
        weight * bi(turn, candidates, head, head_config) for weight, turn in zip(weights, context[::-1], strict=False)
    )


def poly(context, candidates, head, head_config):
    vectors = context_vectors(context, head_config, head.get("codes"))
    return second_attention(after_modules(vectors, head, head_config), text_vectors(candidates, head, head_config))


def late(context, candidates, head, head_config):
    scale = head_config["output_scale"]

    def score(candidate):
        ours, theirs = (own @ head["projection"].T if "projection" in head else own for own in (candidate, context))
        best = torch.cosine_similarity(ours[:, None], theirs[None], dim=-1).amax(1)
        return scale**2 * (candidate / scale @ head["importance"]).softmax(0) @ best

    return torch.stack([score(own) for own in candidates])


def cross(pairs, head, head_config):
    return torch.stack([reduced(own, head_config) for own in pairs]) @ head["weight"]


# Every row of `HEADS` needs one.
FORMULAS = {"turns": turns, "bi": bi, "poly": poly, "late": late, "cross": cross}


def dual_scores(towers, head, head_config, contexts, candidates):
    scale, formula = head_config["output_scale"], FORMULAS[head_config["arch"]]
    outputs = [scale * own for own in outputs_of(towers[-1], candidates)]
    if kept := head_config["layout"].get("turns"):  # Each context is a list of its turns.
        read = ([scale * turn for turn in outputs_of(towers[0], context[-kept:])] for context in contexts)
        return torch.stack([formula(context, outputs, head, head_config) for context in read])
    return torch.stack([formula(scale * own, outputs, head, head_config) for own in outputs_of(towers[0], contexts)])


def cross_scores(tower, head, head_config, pairs, segments):
    outputs = [head_config["output_scale"] * own for own in outputs_of(tower, pairs, segments)]
    return FORMULAS[head_config["arch"]](outputs, head, head_config)
