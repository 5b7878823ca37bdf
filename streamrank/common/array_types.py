"""Array type aliases shared by all layers, and the constructor of record dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
RecordArray = NDArray[Any]  # a structured array: one record per row


def create_record_dtype(**fields: str) -> np.dtype[Any]:
    """Create an aligned structured dtype from field names and NumPy type codes."""
    return np.dtype(list(fields.items()), align=True)
