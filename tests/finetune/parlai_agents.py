"""ParlAI's own agents, at tiny size and with random weights. These functions run in a child process."""

import os
import sys
from pathlib import Path

import torch

# Those of the released models, but for the sizes.
RELEASED = {
    "variant": "xlm", "learn_positional_embeddings": True, "n_positions": 64, "n_segments": 2, "activation": "gelu",
    "embeddings_scale": False, "output_scaling": 0.06, "dict_tokenizer": "bpe", "dict_lower": True,
    "dict_endtoken": "__start__", "text_truncate": 24, "label_truncate": 9, "share_encoders": False,
    "share_word_embeddings": False, "n_layers": 2, "n_heads": 2, "embedding_size": 16, "ffn_size": 24,
    "reduction_type": "mean", "candidates": "inline", "eval_candidates": "inline", "no_cuda": True,
    "lr_scheduler": "none",
}  # fmt: skip


def _find_parlai():
    sys.path.append(os.environ["POLYENC_PARLAI"])  # Last, since that folder has a package named `tests` too.


def _options(folder, **keys):
    from parlai.core.params import ParlaiParser

    return ParlaiParser(True, True).parse_kwargs(datapath=str(folder / "data"), **{**RELEASED, **keys})


def _write_dictionary(folder, lines):
    from parlai.core.dict import DictionaryAgent

    options = _options(folder, model="transformer/polyencoder", dict_file=str(folder / "words.dict"))
    options["dict_maxtokens"] = 160
    dictionary = DictionaryAgent(options)
    for line in lines:
        dictionary.add_to_dict(dictionary.tokenize(line, building=True))
    dictionary.save(options["dict_file"], sort=True)


def _scores(agent, turns, candidates):
    agent.reset()
    batch = agent.batchify([agent.observe({"text": "\n".join(turns), "label_candidates": candidates})])
    vectors = agent._build_candidates(batch, source="inline", mode="eval")[1]
    if agent.opt["normalize_sent_emb"]:  # As in training. With one list for each context, it normalises the wrong axis.
        vectors = vectors[0]
    return agent.score_candidates(batch, vectors)[0].tolist()


@torch.no_grad()
def write_models(folder, lines, cases, contexts, candidates, texts):
    """Saves an agent for each case. Gives each one's scores, and the token ids of the `texts`."""
    _find_parlai()
    from parlai.core.agents import create_agent

    _write_dictionary(folder, lines)
    scores = {}
    for name, keys in cases.items():
        (folder / name).mkdir()
        torch.manual_seed(0)
        agent = create_agent(_options(folder, dict_file=str(folder / "words.dict"), **keys))
        for parameter in agent.model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        agent.model.eval()
        agent.save(str(folder / name / "model"))
        scores[name] = [_scores(agent, turns, candidates) for turns in contexts]
    return {"scores": scores, "ids": [agent.dict.txt2vec(text) for text in texts]}


def save_as_in_2019(model, copy):
    """With ParlAI's `Opt` inside the weights' file, in torch's older format, and with the options as a pickle."""
    import pickle

    _find_parlai()
    from parlai.core.opt import Opt

    options = Opt.load(f"{model}.opt")
    torch.save({**torch.load(model), "opt": options}, copy, _use_new_zipfile_serialization=False)
    Path(f"{copy}.opt").write_bytes(pickle.dumps(options))


def write_dialogues(path, messages):
    _find_parlai()
    from parlai.utils.misc import msg_to_str

    path.write_text("".join(msg_to_str(message) + "\n" * (1 + message["episode_done"]) for message in messages))
