import json

import pytest

from finetune.config import FinetuneConfig
from finetune.data.splitting import TaskData, TrainingFile


@pytest.mark.parametrize("reply_role", [None, "agent"])
def test_each_turn_of_a_long_conversation_is_one_example(tmp_path, reply_role):
    turns = [{"role": ("user", "agent")[n % 2], "content": f"turn {n}"} for n in range(600)]
    path = tmp_path / "talk.jsonl"
    path.write_text(json.dumps({"messages": turns}))
    config = FinetuneConfig.build({"train": str(path), "valid": str(path), "augment": True, "reply_role": reply_role})
    train = TaskData.split(TrainingFile.read(config), config).train
    assert train.strings(train.responses.values) == [f"turn {n}" for n in range(1, 600)]
