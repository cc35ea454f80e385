from tests.pretrain.conftest import command, reference, toy_bert  # noqa: F401
