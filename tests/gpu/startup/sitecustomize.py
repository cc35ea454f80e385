"""Python imports this as it starts, where tests/gpu/stand_in.py has put this folder on its path."""

import os
import sys

from tests.gpu import stand_in

if os.environ.get("CUDA_VISIBLE_DEVICES") and "resource_tracker" not in sys.orig_argv[-1]:
    stand_in.install(os.environ[stand_in.KIND])
