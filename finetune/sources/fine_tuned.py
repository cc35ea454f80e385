"""A model with a head of ours: fine-tuned here or imported from ParlAI, as it is or in ONNX."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from finetune.formats import ONNX, RANKER, checksum_mismatch, damaged_model
from finetune.model.head_config import AnswerConfig, HeadConfig
from finetune.model.prompts import GivenPrompts
from finetune.sources.source import Source, TrainedParts
from polyenc_core.errors import UserError, reading
from polyenc_core.fingerprints import fingerprint, sha256_of
from polyenc_core.storage import Json
from pretrain.model.model_files import usable_positions
from shards.tokenizer import FILES

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.towers import Model

HEAD_FILE = "head.safetensors"
# For a model card.
RANKER_USE = """from polyenc import Ranker

ranker = Ranker.load(folder)
ranker.rank(["an earlier turn", "the last turn"], ["one reply", "another reply"], top=1)"""


def seal_ranker(folder: Path, design: HeadConfig, head: dict[str, Tensor], origin: Json) -> None:
    """Add the head and the description to a folder that holds the towers."""
    from safetensors.torch import save

    (folder / HEAD_FILE).write_bytes(save({name: value.contiguous() for name, value in head.items()}))
    paths = [
        folder / HEAD_FILE,
        *(path for name in design.tower_names for path in folder.glob(f"{name}/*.safetensors")),
    ]
    checksums = {path.relative_to(folder).as_posix(): sha256_of(path) for path in sorted(paths)}
    RANKER.seal(folder, {"design": design.to_json(), "checksums": checksums, **origin})


class FineTuned(Source):
    kind = RANKER
    design: HeadConfig

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder, name)
        self.description, self.encoder_folder = self.kind.read(folder), folder / "context"
        try:
            self.design = design = HeadConfig.from_json(self.description.get("design"))
            self.answers = TypeAdapter(AnswerConfig).validate_python(self.description.get("answers", {}))
        except UserError as error:
            raise UserError(f"Cannot load {name}. {error}") from None
        except ValueError:
            raise damaged_model(folder, f"its {self.kind.marker} describes no model") from None
        if len(self.answers.turn_weights) not in (0, design.text_format.turns):
            raise damaged_model(folder, "its turn_weights do not fit its turns")
        prompts, pools_prompt = design.text_format.prompts.texts, not any(design.unpooled_tokens)
        self.parts = TrainedParts(
            design.reduction, design.modules, design.normalize, prompts, pools_prompt, design.classifier
        )

    @staticmethod
    def recognises(folder: Path) -> bool:
        """Even with a damaged description. Only a pre-trained model has a config.json beside that."""
        return RANKER.is_at(folder) or ((folder / RANKER.marker).exists() and not (folder / "config.json").exists())

    def fingerprint(self) -> str:
        return fingerprint([self.description.get(key) for key in ("design", "checksums")])

    def check(self) -> None:
        if cause := checksum_mismatch(self.folder, self.description):
            raise damaged_model(self.folder, cause)

    def load_towers(self, config: Any) -> tuple[list[Any], list[str]]:
        from transformers import AutoModel

        from pretrain.model.loading import load_pretrained

        self.check()
        towers = []
        for name in self.design.tower_names:
            tower, missing, unused = load_pretrained(AutoModel, self.folder / name, config=config)
            if missing or unused or self.design.longest_text > usable_positions(tower.config.to_dict()):
                raise damaged_model(self.folder, f"{name}/config.json does not fit its weights")
            towers.append(tower)
        return towers, []

    def head_weights(self) -> dict[str, Tensor]:
        from safetensors.torch import load_file

        return load_file(self.folder / HEAD_FILE)

    def load_ranker(self, prompts: GivenPrompts) -> tuple[Model, str]:
        from finetune.model.towers import build_model

        self.load_head(model := build_model(self.design, self.load_towers(None)[0]))
        with reading(self.encoder_folder):
            tokenizer = sha256_of(self.encoder_folder / FILES[0])
        return model, fingerprint([self.description["design"], self.description["checksums"], tokenizer])


class Onnx(FineTuned):
    kind = ONNX

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder, name)
        self.encoder_folder = folder

    @staticmethod
    def recognises(folder: Path) -> bool:
        return ONNX.is_at(folder)

    @cached_property
    def encoder(self) -> Json:
        raise UserError(f"{self.name} is in ONNX, which cannot be trained. Give the model that it was made from.")

    def load_ranker(self, prompts: GivenPrompts) -> tuple[Model, str]:
        from finetune.model.onnx_towers import Graph, OnnxCrossEncoder, OnnxDualEncoder

        self.check()
        width, identity = self.description.get("tower_width"), self.description.get("fingerprint")
        if not (isinstance(width, int) and width > 0 and isinstance(identity, str)):
            raise damaged_model(self.folder, f"its {ONNX.marker} describes no model")
        graphs = [Graph(self.folder / f"{name}.onnx", width) for name in self.design.tower_names]
        return (OnnxCrossEncoder if self.design.head.reads_pairs else OnnxDualEncoder)(self.design, graphs), identity
