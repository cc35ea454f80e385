"""What `--init` names, and how much of it a run keeps: an encoder, a reranker, or a model that was fine-tuned here."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

from finetune.config import FinetuneConfig
from finetune.formats import RANKER, ranker_kind
from finetune.model.head_config import HeadConfig, read_head_config
from finetune.model.prompts import Prompts
from finetune.model.texts import TextFormat
from finetune.sources.source import TrainedParts, own_tokenizer
from polyenc_core.errors import UserError
from polyenc_core.storage import Json, fingerprint
from pretrain.engine.recipes import Values
from pretrain.model.locating import locate_model
from pretrain.model.model_files import describe_weights, model_fingerprint, read_encoder_config, usable_positions
from shards.text.options import valid_unicode
from shards.tokenizer import TextTokenizer

# What `--dry-run` shows as the source of a value that a fine-tuned model gave.
FROM_INIT = "the model of --init"
# The scale was calibrated for these, so a change of one calibrates it again.
_SCALE_KEYS = ("reduction", "normalize", "keep_modules")


@dataclass(frozen=True)
class StartingPoint:
    name: str
    folder: Path
    # The config.json of its encoder.
    encoder: Json
    parts: TrainedParts
    fine_tuned: HeadConfig | None

    @classmethod
    def open(cls, name: str) -> Self:
        folder, flag = locate_model(name), f"--init {name}"
        if ranker_kind(folder).is_at(folder):
            own = read_head_config(folder, flag)
            return cls(
                name, folder, read_encoder_config(folder / "context", flag), TrainedParts.of_fine_tuned(own), own
            )
        encoder = read_encoder_config(folder, flag)
        return cls(name, folder, encoder, TrainedParts.read(folder, encoder), None)

    @property
    def encoder_folder(self) -> Path:
        return self.folder / "context" if self.fine_tuned else self.folder

    @property
    def has_two_towers(self) -> bool:
        return self.fine_tuned is not None and len(self.fine_tuned.tower_names) == 2

    def fingerprint(self) -> str:
        if self.fine_tuned:
            return fingerprint([RANKER.read(self.folder).get(key) for key in ("design", "checksums")])
        return model_fingerprint(self.folder)

    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.read(self.encoder_folder) if self.fine_tuned else own_tokenizer(self.folder)

    def check_outside(self, run: Path) -> None:
        if self.folder.resolve().is_relative_to((run / "model").resolve()):
            raise UserError(
                f"--init {self.name} is the model of {run}, which this run would replace. Choose another --out."
            )

    def own_values(self, given: FinetuneConfig) -> Values:
        """The keys that continue a fine-tuned model as it is. Under another head, only its towers continue."""
        if (own := self.fine_tuned) is None:
            return {}
        asked = given.model_dump(exclude_unset=True)
        if asked.get("arch", given.arch if "codes" in asked else own.arch) != own.arch:
            return {} if own.head.reads_pairs else {"shared_tower": own.shared_tower}
        values = {key.name: getattr(own, key.name) for key in fields(own) if key.name in FinetuneConfig.model_fields}
        values |= {
            "keep_head": own.classifier is not None,
            "keep_modules": bool(own.modules),
            "max_context_tokens": own.text_format.max_context_tokens,
            "max_candidate_tokens": own.text_format.max_candidate_tokens,
        }
        if any(asked.get(key, values[key]) != values[key] for key in _SCALE_KEYS):
            del values["output_scale"]
        if values["keep_head"] and not asked.get("keep_head", True):  # Only a reranker's two texts share one limit.
            del values["max_context_tokens"], values["max_candidate_tokens"]
        return values

    def text_tokens(self, values: Values, tokenizer: TextTokenizer, specials: int) -> int:
        """The encoder's positions, less the special tokens and both prompts. `values` are not yet resolved."""
        given = (values.get(f"{side}_prompt", "auto") for side in ("context", "candidate"))
        texts = [own if text == "auto" else str(text) for text, own in zip(given, self.parts.prompts, strict=True)]
        positions = usable_positions(self.encoder)
        prompts = len(tokenizer.encode_flat([valid_unicode(text).rstrip(" ") for text in texts])[0])
        if positions - specials - prompts < 2:
            raise UserError(f"The prompts leave no room in the {positions} positions of {self.name}. Shorten them.")
        return positions - specials - prompts

    def _check(self, config: FinetuneConfig) -> None:
        if config.keep_head and not (config.head.reads_pairs and self.parts.classifier):
            raise UserError(
                "keep_head needs --arch cross, and an --init that is a reranker with one output. Leave it out."
            )
        if not config.head.uses_modules and (config.normalize or config.keep_modules or "+" in config.reduction):
            raise UserError(
                f"--arch {config.arch} has no use for normalize, keep_modules or several poolings. Leave them out."
            )
        if config.keep_modules and self.parts.modules and not self.parts.has_modules_for(config.reduction):
            raise UserError(
                f"The modules of {self.name} take the vectors of reduction={self.parts.reduction}, and those of "
                f"{config.reduction} have another width. Leave out reduction, or set keep_modules=false."
            )

    def _text_format(self, config: FinetuneConfig, tokenizer: TextTokenizer) -> TextFormat:
        prompts = Prompts.of(tokenizer, config.context_prompt, config.candidate_prompt)
        context, candidate = config.max_context_tokens, config.max_candidate_tokens
        own = self.fine_tuned.text_format if self.fine_tuned else TextFormat(tokenizer.special_tokens, 1, 1)
        text_format = replace(
            own, max_context_tokens=context, max_candidate_tokens=candidate, prompts=prompts, max_pair_tokens=None
        )
        excess = text_format.longest_pair - usable_positions(self.encoder)
        if config.keep_head and 0 < excess <= min(context, candidate):  # Each fits alone.
            return replace(text_format, max_pair_tokens=context + candidate - excess)
        return text_format

    def head_config(self, config: FinetuneConfig, tokenizer: TextTokenizer) -> HeadConfig:
        """Its scale is 1 until it is calibrated."""
        self._check(config)
        keys = {
            key.name: getattr(config, key.name) for key in fields(HeadConfig) if key.name in type(config).model_fields
        }
        text_format = self._text_format(config, tokenizer)
        own, pools_prompt = self.fine_tuned, self.parts.pools_prompt or not config.head.uses_modules
        new = HeadConfig(
            **{**keys, "output_scale": config.output_scale or 1.0},
            text_format=text_format,
            classifier=self.parts.classifier if config.keep_head else None,
            modules=self.parts.modules if config.keep_modules else (),
            unpooled_tokens=(0, 0) if pools_prompt else text_format.prompts.unpooled_tokens(tokenizer),
            separate_embeddings=self.has_two_towers and not (config.shared_tower or config.head.reads_pairs),
        )
        return replace(new, score_offset=own.score_offset) if own and self.keeps_trained_head(new) else new

    def keeps_trained_head(self, new: HeadConfig) -> bool:
        """Whether the run continues the codes, or other such weights, of a fine-tuned model."""
        own = self.fine_tuned
        if own is None or (own.arch, own.classifier) != (new.arch, new.classifier):
            return False
        if own.head.per_token and own.token_width != new.token_width:
            return False
        return not own.head.uses_codes or (own.codes, own.code_kind) == (new.codes, new.code_kind)

    def unused_parts(self, new: HeadConfig) -> list[str]:
        """In words, what the model was trained with and the run leaves out."""
        from finetune.sources.hugging_face import load_tower

        own, parts = self.fine_tuned, self.parts
        weights = [] if own else load_tower(self.folder, f"--init {self.name}", self.encoder)[1]
        unused = [*parts.unsupported, *describe_weights([*weights, *parts.unread_files])]
        if own and not self.keeps_trained_head(new):
            unused.append(f"its head (it is a {own})")
        elif parts.classifier and not new.classifier:
            unused.append("its trained head (--arch cross keeps it, with keep_head=true)")
        elif parts.reduction and new.head.per_token:
            if not own:
                unused.append(f"its pooling ({parts.reduction}; a {new} keeps every token's vector)")
        elif parts.reduction not in (None, new.reduction):
            unused.append(f"its pooling ({parts.reduction}; the reduction is {new.reduction})")
        if self.has_two_towers and len(new.tower_names) == 1:
            unused.append("its candidate tower")
        if parts.modules and not new.modules:
            unused.append(f"its modules after the pooling ({', '.join(module.kind for module in parts.modules)})")
        if parts.normalizes and new.head.uses_modules and not new.normalize:
            unused.append("its unit vectors (normalize=true keeps them)")
        prompts = new.text_format.prompts.context, new.text_format.prompts.candidate
        unused += [
            f"its prompt {old!r}" for old, used in zip(parts.prompts, prompts, strict=True) if old not in ("", used)
        ]
        return unused
