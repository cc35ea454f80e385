import re
import subprocess
import sys

import pytest

from polyenc.cli import COMMANDS, main
from tests.processes import refusal


def test_help_imports_no_heavy_library():
    code = "import sys; from polyenc.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)
    assert "pretrain" in ended.stdout
    assert not {"torch", "transformers", "numpy", "pydantic", "deepspeed"} & set(ended.stderr.split())


def test_a_misspelt_command_or_flag_gets_the_nearest_one():
    assert "Did you mean 'shard'?" in refusal("shards")
    assert "Did you mean '--vocab-size'?" in refusal("shard", "a", "--out", "b", "--vocabsize", "3")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_begins_with_a_few_flags_and_lists_each_once(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    parts = re.split(r"(?m)^(\w[\w ]+):\n", capsys.readouterr().out)[1:]
    entries = {title: re.findall(r"(?m)^  (\S+)", text) for title, text in zip(parts[::2], parts[1::2], strict=True)}
    listed = [name for names in entries.values() for name in names]
    assert len(listed) == len(set(listed)) and len(entries.get("start here", [])) <= 8
    if command == "finetune":
        assert parts[0] == "start here" and entries["start here"][:3] == ["RECIPE", "--out", "--train"]
        assert {"--lr", "beta2"} <= set(entries["length and optimizer"])
