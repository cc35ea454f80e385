import pytest

from tests.shards.sets import build, small_blocks


@pytest.fixture(scope="session")
def finished_set(tmp_path_factory, conversations):
    """Several tars of several blocks. Copy it before changing it."""
    with small_blocks():
        out = tmp_path_factory.mktemp("finished") / "set"
        return build(conversations, out, max_tokens=48, shard_size=0.025, valid_share=0.1)
