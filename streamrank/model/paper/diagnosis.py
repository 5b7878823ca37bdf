"""Connectivity, spectral gaps and an error bound of a board's comparison graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.text import format_value
from streamrank.model.compact_chain import CompactChain
from streamrank.model.paper import theorem
from streamrank.model.paper.design import ComparisonDesign
from streamrank.model.paper.graph import ComparisonGraph
from streamrank.model.paper.spectral_gaps import compute_asr_gap, compute_lsr_gap, compute_rc_gap
from streamrank.model.paper.theorem import CONFIDENCE, ErrorBound, format_number
from streamrank.storage.counts import Counts

NameLookup = Callable[[Ints], list[str]]
_MAX_LISTED_ITEMS = 5  # items in one sentence
_BOTTLENECK_FRACTION = 0.15  # of a group's comparisons that cross the cut


@dataclass(frozen=True)
class GraphCut:
    """A group of items, with its comparison counts across a cut of its component."""

    items: tuple[str, ...]  # most compared first
    crossing: float  # comparisons with the rest
    comparisons: float  # all that involve the group


@dataclass(frozen=True)
class Diagnosis:
    """A board's graph statistics; `str()` gives a report.

    The gaps, `bound` and `cut` are those of the largest component.
    """

    board: str
    items: int
    sets: int  # distinct ones, pairs included
    set_sizes: tuple[int, int]  # minimum and maximum
    comparisons: float
    components: int
    largest_component: int
    strongly_connected: int  # the size of the largest strongly connected component
    degree_ratio: float
    asr_gap: float
    baseline: str  # "RC" if every set is a pair, else "LSR"
    baseline_gap: float
    gaps_settled: bool  # if not, the gaps are upper limits
    bound: ErrorBound
    cut: GraphCut
    weaknesses: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.format_lines())

    def format_lines(self) -> list[str]:
        """Format the report, with each sentence on one unwrapped line."""
        min_size, max_size = self.set_sizes
        sizes = f"{min_size:,}" if min_size == max_size else f"{min_size:,} to {max_size:,}"
        qualifier = "" if self.gaps_settled else "at most "
        scope = " (largest component)" if self.components > 1 else ""
        figures = {
            "items": f"{self.items:,}",
            "comparisons": format_number(self.comparisons),
            "distinct sets": f"{self.sets:,}, of size {sizes}",
            "components": f"{self.components:,}, the largest with {self.largest_component:,} items",
            "strongly connected": f"{self.strongly_connected:,} of {self.items:,} items",
            "degree ratio": format_number(self.degree_ratio),
            "spectral gap, ASR": f"{qualifier}{self.asr_gap:.3g}{scope}",
            f"spectral gap, {self.baseline}": f"{qualifier}{self.baseline_gap:.3g}{scope}",
        }
        return [
            f"Board {format_value(self.board)}",
            *(f"  {label:20}{figure}" for label, figure in figures.items()),
            "",
            "Theorem 1",
            *(f"  {sentence}" for sentence in self._describe_bound()),
            "",
            "Where it is weakest",
            *(f"  {sentence}" for sentence in self.weaknesses),
        ]

    def _describe_bound(self) -> list[str]:
        bound, value = self.bound, format_number(self.bound.value)
        if bound.broken:
            sentences = [
                f"It does not apply: {'; '.join(bound.broken)}.",
                f"If it did, its bound on the total-variation error would be {value}.",
            ]
        else:
            sentences = [
                f"With probability {CONFIDENCE:.0%}, the total-variation error of the paper's"
                f" estimate is at most {value}, if the fitted weights are near the true ones."
            ]
        if not self.gaps_settled:
            sentences.append("The gap is an upper limit, so the true bound may be larger.")
        if bound.vacuous:
            sentences.append(
                "That is vacuous, since this error never exceeds 1. It would take"
                f" {format_number(bound.plays_needed)} comparisons of every set to fall below 1."
            )
        return sentences


def diagnose_counts(
    board: str, counts: Counts, scale: float, weights: Floats, get_names: NameLookup
) -> Diagnosis:
    """Diagnose `counts`, given the fitted `weights`.

    `scale` is the number of comparisons per stored count, and `get_names` maps nodes to item ids.
    """
    size = len(weights)
    design = ComparisonDesign.from_graph(ComparisonGraph(counts, size), scale)
    chain = CompactChain(counts, size)
    labels = design.label_components()
    is_in_largest = labels == np.bincount(labels).argmax()
    largest, disconnected = design.select_component(is_in_largest), chain.find_disconnected_nodes()
    weights = weights[is_in_largest]
    gap = compute_asr_gap(largest, weights)
    baseline = (compute_rc_gap if design.is_pairwise else compute_lsr_gap)(largest, weights)
    # With equal weights the chain is a random walk on the graph. Its slowest mode gives the cut.
    order = compute_asr_gap(largest, np.ones(largest.size)).mode.argsort()
    group, crossing, group_comparisons = largest.find_sparsest_cut(order)
    item_comparisons = design.comparisons @ design.members

    def sort_by_comparisons(nodes: Ints) -> Ints:
        return nodes[np.argsort(-item_comparisons[nodes], kind="stable")]

    def format_items(nodes: Ints) -> str:
        names = get_names(sort_by_comparisons(nodes)[:_MAX_LISTED_ITEMS])
        suffix = f" and {len(nodes) - len(names):,} more" if len(nodes) > len(names) else ""
        return ", ".join(map(format_value, names)) + suffix

    group = sort_by_comparisons(np.flatnonzero(is_in_largest)[group])
    components, broken, weaknesses = int(labels.max()) + 1, [], []
    if components > 1:
        broken.append("the graph is not connected")
        weaknesses.append(
            f"Scores compare only within a component. No comparison connects the largest to"
            f" {format_items(np.flatnonzero(~is_in_largest))}."
        )
    elif len(disconnected):
        broken.append("without a prior, some weights would be 0")
    if crossing < _BOTTLENECK_FRACTION * group_comparisons:
        weaknesses.append(
            f"The sparsest cut is around {format_items(group)}: the rest are in only"
            f" {format_number(crossing)} of this group's {format_number(group_comparisons)}"
            " comparisons. Compare its items with others."
        )
    else:
        weaknesses.append(
            f"No bottleneck was found. The most separate group has"
            f" {crossing / group_comparisons:.0%} of its comparisons with the rest:"
            f" {format_items(group)}."
        )
    for endpoints, outcome in ((chain.winners, "won"), (chain.losers, "lost")):
        if len(nodes := np.flatnonzero(np.bincount(endpoints, minlength=size) == 0)):
            items = format_items(nodes)
            weaknesses.append(f"Never {outcome}, so only the prior bounds the score: {items}.")
    if (min_count := item_comparisons.min()) < item_comparisons.max():
        weaknesses.append(
            f"Least compared ({format_number(min_count)}, where the median is"
            f" {format_number(np.median(item_comparisons))}):"
            f" {format_items(np.flatnonzero(item_comparisons == min_count))}."
        )
    return Diagnosis(
        board=board,
        items=size,
        sets=len(design.comparisons),
        set_sizes=(int(design.set_sizes.min()), int(design.set_sizes.max())),
        comparisons=float(design.comparisons.sum()),
        components=components,
        largest_component=largest.size,
        strongly_connected=size - len(disconnected),
        degree_ratio=design.degree_ratio,
        asr_gap=gap.value,
        baseline="RC" if design.is_pairwise else "LSR",
        baseline_gap=baseline.value,
        gaps_settled=gap.converged and baseline.converged,
        bound=theorem.compute_error_bound(largest, weights, gap.value, broken),
        cut=GraphCut(tuple(get_names(group)), crossing, group_comparisons),
        weaknesses=tuple(weaknesses),
    )
