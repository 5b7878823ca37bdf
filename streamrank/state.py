"""The serializable state of boards or of a task."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class State:
    """An immutable copy of JSON values (`meta`) and numeric `arrays`, storable without pickle.

    Pickled rankers refer to this class and its fields by name, so those names must not change.
    """

    meta: dict[str, Any]
    arrays: dict[str, NDArray[Any]]
