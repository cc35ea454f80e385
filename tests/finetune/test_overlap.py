from finetune.config import FinetuneConfig
from finetune.data.splitting import TaskData, TrainingFile
from tests.corpora import write_lines


def test_examples_that_are_trained_on_are_not_validated_on(tmp_path):
    rows = [{"context": f"question {n}", "response": f"answer {n}"} for n in range(60)]
    files = {"train": rows[:30], "valid": rows[25:]}
    paths = {name: str(write_lines(tmp_path / f"{name}.jsonl", part)) for name, part in files.items()}
    data = TaskData.split(TrainingFile.read(config := FinetuneConfig.build({**paths, "init": "unused"})), config)
    assert len(data.train) == 30
    assert [data.valid.example(row).context for row in range(len(data.valid))] == [[r["context"]] for r in rows[30:]]
