"""Quicker attention, dropout and linear layers for a CPU. The key `cpu_kernels` turns them all off."""

import os
from pathlib import Path


def is_amd_with_avx512() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and {"AuthenticAMD", "avx512f"} <= set(info.read_text().split())


def limit_onednn_cache() -> None:
    """Each pass has its own number of tokens, and by default oneDNN keeps a thousand shapes' kernels: over a gigabyte.

    The limit holds for the whole process, so commands and training set it, and a `Ranker` does not.
    """
    if is_amd_with_avx512():
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
