"""The properties of a log that determine the grid, the baselines and the metrics."""

import math
from dataclasses import dataclass

import numpy as np

from streamrank.events import EventBatch
from streamrank.events.grammar import HIDE, INVALID, NO_CHOICE, SLATE

_MIN_SLOT_WIN_SHARE = 0.05


@dataclass
class LogSummary:
    event_count: int = 0
    comparison_count: int = 0
    dated_count: int = 0  # comparisons with a `ts`
    clicked_count: int = 0  # slates with a winner
    unclicked_count: int = 0
    out_of_order: int = 0
    has_single_item_slates: bool = False
    has_large_slates: bool = False  # of three or more items
    game_count: int = 0  # comparisons of two sides, of which one wins or both draw
    home_win_count: int = 0  # games that the side in the earlier slot won
    away_win_count: int = 0
    has_margins: bool = False  # whether a game has `scores` that differ
    has_teams: bool = False
    has_features: bool = False  # whether a board's options name features
    oldest_time: float = math.inf
    newest_time: float = -math.inf

    def add_events(self, events: EventBatch) -> None:
        shapes, sizes = events.event_headers["shape"], events.event_headers["size"]
        is_comparison, is_clicked = (shapes != INVALID) & (shapes < HIDE), shapes == SLATE
        times = events.times[is_comparison & events.has_ts]
        self.event_count += len(events)
        self.comparison_count += int(is_comparison.sum())
        self.dated_count += len(times)
        self.clicked_count += int(is_clicked.sum())
        self.unclicked_count += int((shapes == NO_CHOICE).sum())
        self.has_single_item_slates |= bool((sizes[is_clicked] == 1).any())
        self.has_large_slates |= bool((sizes[is_clicked] > 2).any())
        self.has_teams |= events.has_teams
        headers = events.event_headers
        games = headers[is_comparison & (shapes != NO_CHOICE) & (headers["side_count"] == 2)]
        self.game_count += len(games)
        winners = events.participants[games["first_participant"]]
        losers = events.participants[games["first_participant"] + games["size"] - 1]
        is_decisive = winners["rank"] != losers["rank"]
        self.home_win_count += int((is_decisive & (winners["slot"] < losers["slot"])).sum())
        self.away_win_count += int((is_decisive & (winners["slot"] > losers["slot"])).sum())
        self.has_margins |= events.margins is not None and bool((events.margins > 0).any())
        if len(times):
            newest_times = np.maximum.accumulate(times).clip(self.newest_time)
            self.out_of_order += int((times < newest_times).sum())
            self.oldest_time = min(self.oldest_time, float(times.min()))
            self.newest_time = float(newest_times[-1])

    @property
    def span(self) -> float | None:
        """The seconds between the oldest and the newest comparison; None if one has no `ts`."""
        if self.dated_count < self.comparison_count:
            return None
        return max(self.newest_time - self.oldest_time, 0.0)

    @property
    def has_home_sides(self) -> bool:
        """Whether games have a display order. If it is winner first, it does not count."""
        counts = self.home_win_count, self.away_win_count
        return min(counts) > _MIN_SLOT_WIN_SHARE * sum(counts)

    @property
    def needs_no_choice(self) -> bool:
        return self.unclicked_count > 0 or self.has_single_item_slates

    @property
    def is_slate_log(self) -> bool:
        """Whether to use the click metrics and baselines, which have no term for features."""
        return self.has_slate_majority and not self.has_features

    @property
    def has_slate_majority(self) -> bool:
        """Whether most comparisons are slates. Choices between two items count as pairs."""
        has_majority = 2 * (self.clicked_count + self.unclicked_count) > self.comparison_count
        return has_majority and (self.needs_no_choice or self.has_large_slates)
