"""The interfaces for solving and publishing boards, whether their counts are local or sharded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from streamrank.common.array_types import Floats, Ints
from streamrank.model.identification import Identification
from streamrank.model.uncertainty import CovarianceInput, Uncertainty, estimate_uncertainty
from streamrank.snapshot import Snapshot
from streamrank.state import State


@dataclass(frozen=True)
class StoreSizes:
    boards: int
    items: int
    sets: int  # choice sets other than plain pairs
    edges: int  # row entries: loser→winner pairs and set members
    bytes: int


class RankedBoard(Protocol):
    """One board of a `BoardSet`."""

    name: str
    identification: Identification

    def __len__(self) -> int:
        """Return the item count, including hidden items."""

    @property
    def entry_count(self) -> int:
        """The number of edges and set members, to which the cost of a sweep is proportional."""

    @property
    def is_exact(self) -> bool:
        """Whether the scores have converged on all applied events."""

    @property
    def needs_solving(self) -> bool:
        """Whether the board has new events, or is neither converged nor stalled."""

    def build_covariance_input(self) -> tuple[Ints, CovarianceInput]:
        """Return the node indices and an immutable input for computing their standard errors."""

    def set_standard_errors(self, nodes: Ints, se: Floats) -> None:
        """Store the standard errors `se` of the `nodes` from `build_covariance_input`."""

    def set_uncertainty(self, nodes: Ints, uncertainty: Uncertainty) -> None:
        """Store the standard errors of `nodes` and of the other parameters, and the covariance."""

    def compute_standard_errors(self) -> None:
        """Compute and store the standard errors at the current scores."""
        nodes, covariance_input = self.build_covariance_input()
        self.set_uncertainty(nodes, estimate_uncertainty(covariance_input))


class BoardSet(Protocol):
    """Boards by name. Not thread-safe."""

    @property
    def names(self) -> list[str]:
        """The boards that have events. One with only inherited hidden marks is omitted."""

    def __getitem__(self, name: str) -> RankedBoard: ...

    def get_changed_names(self) -> list[str]:
        """Return the boards with events since their last solve, least recently changed first."""

    def clear_changes(self) -> None:
        """Make `get_changed_names` omit the events so far. Their boards still need solving."""

    def solve_boards(
        self,
        names: Sequence[str],
        tol: float = 1e-6,
        max_iterations: int | None = None,
        seconds: float | None = None,
        rough_tol: float | None = None,
    ) -> None:
        """Iterate on the boards `names` until their estimated error is at most `tol`.

        The call returns early after `max_iterations` or `seconds`, and without new events a later
        call resumes it. With `rough_tol`, a large board may apply only the updates that exceed
        that value, and remain unconverged. Raises OptionError for an invalid `tol` or
        `max_iterations`.
        """

    def build_snapshot(self, name: str) -> Snapshot:
        """Return an immutable copy of the current ranking of board `name`."""

    def get_sizes(self) -> StoreSizes:
        """Return the totals over all boards."""

    def export_state(self) -> State:
        """Return a copy of the counts for a checkpoint."""
