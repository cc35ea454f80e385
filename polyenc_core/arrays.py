"""Names for array types."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
