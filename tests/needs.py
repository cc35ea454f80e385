"""What some tests need from the machine."""

import os

import pytest


def skip_unless(present, reason):
    """CI sets POLYENC_REQUIRE_ALL, so that nothing goes untested unnoticed."""
    if not present:
        (pytest.fail if os.environ.get("POLYENC_REQUIRE_ALL") else pytest.skip)(reason)


def hub_model(name, weights=True):
    """The folder of a model from the Hugging Face Hub."""
    from polyenc_core.errors import UserError
    from pretrain.model.locating import locate_model

    try:
        return locate_model(name, weights)
    except UserError as error:
        return skip_unless(False, f"The Hub is out of reach: {error}")
