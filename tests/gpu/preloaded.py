"""What the fork server of the simulated GPU imports once."""

import importlib
import os

from tests.gpu import simulated

os.environ.pop("DS_ACCELERATOR", None)
os.environ.update(CUDA_VISIBLE_DEVICES="0", HF_HUB_OFFLINE="1")
simulated.install()
importlib.import_module("tests.preloaded")
