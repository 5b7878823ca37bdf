"""Names the features and items whose parameters a board's counts do not determine."""

import warnings
from collections.abc import Mapping, Sequence

from streamrank.common.errors import DisconnectedError, OptionError
from streamrank.common.text import format_value
from streamrank.model.identification import Cause, Identification
from streamrank.model.solvers.newton import UndeterminedScoresError
from streamrank.snapshot import Snapshot

_MAX_REPORTED_ITEMS = 10


def require_identified(snapshot: Snapshot, identification: Identification) -> None:
    """Raise OptionError for a redundant feature, and warn of one that only a prior determines."""
    if causes := identification.redundant:
        remedy = "Remove a named feature from `features`, or add events that vary it independently"
        raise OptionError(f"{format_causes(snapshot, causes)}. {remedy}")
    if causes := identification.prior_determined:
        message = f"{format_causes(snapshot, causes)}. The estimate depends on the prior"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def format_causes(snapshot: Snapshot, causes: Mapping[int, Cause]) -> str:
    """Describe why the features at the indices in `causes` are not identified."""
    names = list(snapshot.coefficients or ())
    parts = [f"feature {names[index]!r} {causes[index].value}" for index in sorted(causes)]
    return (
        f"the events of board {snapshot.board!r} do not identify every feature: {'; '.join(parts)}"
    )


def format_item_names(names: Sequence[str]) -> str:
    """List the first of `names`, and count the rest."""
    omitted_count = len(names) - _MAX_REPORTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(format_value, names[:_MAX_REPORTED_ITEMS])) + suffix


def create_undetermined_error(
    names: Sequence[str], error: UndeterminedScoresError
) -> DisconnectedError:
    """Create the error for the user. `names` are those of the items among `error.nodes`."""
    subject = format_item_names(names) if names else "the no-choice item"
    if error.is_unbounded:
        cause = f"not finite: no outcome limits the gap between the other items and {subject}"
    else:
        cause = (
            f"not unique: the events do not determine those of {subject}, as when teammates"
            " always play together, or no event links two groups"
        )
    return DisconnectedError(f"with prior=0 the scores are {cause}. Use a prior above 0")
