"""The intermediate files of a build. Each appears whole, so whatever exists need not be done again."""

import json
from dataclasses import dataclass
from pathlib import Path

from polyenc_core.errors import UserError
from polyenc_core.storage import Json, new_folder
from shards.build.overlap import ExcludedTexts
from shards.build.plan import Bucket, Plan
from shards.config import ShardConfig
from shards.tokenizer import TextTokenizer


@dataclass(frozen=True)
class Workspace:
    folder: Path
    plan: Plan
    config: ShardConfig
    excluded: ExcludedTexts | None = None

    @property
    def scattered(self) -> Path:
        return self.folder / "scattered"

    @property
    def built(self) -> Path:
        """Buckets and the tokenizer depend on every input, so they are kept by plan."""
        return self.folder / f"built-{self.plan.name}"

    @property
    def tokenizer(self) -> Path:
        return self.built / "tokenizer"

    def save_tokenizer(self, tokenizer: TextTokenizer) -> None:
        with new_folder(self.tokenizer) as tmp_folder:
            tokenizer.save(tmp_folder)

    def part_file(self, part: str, suffix: str) -> Path:
        return self.scattered / f"{part}.{suffix}"

    def bucket_file(self, bucket: Bucket, suffix: str) -> Path:
        return self.built / f"{bucket.source}-{bucket.number}.{suffix}"

    def part_report(self, part: str) -> Json:
        return _report(
            self.part_file(part, "json"), f"{self.plan.parts[part][0].path} has not been scattered", "scatter"
        )

    def bucket_report(self, bucket: Bucket) -> Json:
        return _report(
            self.bucket_file(bucket, "json"), f"bucket {bucket.number} of {bucket.source} has not been built", "build"
        )


def missing_part(what: str, stage: str) -> UserError:
    return UserError(f"A part of the shard set is missing: {what}. Run --stage {stage} again, with all of its tasks.")


def _report(path: Path, otherwise: str, stage: str) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        path.unlink(missing_ok=True)
        raise missing_part(otherwise, stage) from None
