"""Random numbers that are a function of their keys, so that no generator's state is ever saved or shared.

They also do not depend on NumPy's generators, whose streams may change between its versions.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from polyenc_core.arrays import Ints

Keys = NDArray[np.uint64]


def derive(keys: Keys, numbers: int | NDArray[Any]) -> Keys:
    """New keys, by the output function of SplitMix64. The arguments broadcast."""
    state = keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def key_of(*numbers: int) -> Keys:
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = derive(key, number)
    return key


def below(keys: Keys, bound: int | Ints) -> Ints:
    return (keys % np.asarray(bound, np.uint64)).astype(np.int64)


def uniform(keys: Keys) -> NDArray[np.float64]:
    return (keys >> np.uint64(11)) * 2.0**-53


def permutation(key: Keys, count: int) -> Ints:
    return derive(key, np.arange(count)).argsort(kind="stable")
