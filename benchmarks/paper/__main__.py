"""Reproduce the paper: print the tables of docs/paper.md, and draw its plots."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.harness import get_data_directory
from benchmarks.paper import plots, real, synthetic
from benchmarks.paper.runs import DEFAULT, CountedEvents

COMPARISONS = [100, 300, 1_000, 3_000, 10_000, 30_000, 100_000]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(title, *cells):
    print(f"\n{title}\n")
    print_row(*cells)
    print("|" + "---|" * len(cells))


def report_figure_1(trials, output_directory):
    title = "Figure 1: median iterations to stop, and mean L1 error there"
    print_heading(title, "Panel", "ASR", "RC or LSR", "Default solver", "Trials with ASR first")
    panels = {}
    for topology, size in synthetic.PANELS:
        curves = panels[topology, size] = synthetic.compute_figure_1(topology, size, trials)
        asr, baseline, _ = curves.values()
        cells = [f"{np.median(c.iterations):,.0f} ({c.errors[-1]:.4f})" for c in curves.values()]
        print_row(f"{topology}, m = {size}", *cells, (asr.iterations < baseline.iterations).sum())
    plots.plot_figure_1(panels, output_directory / "paper-figure-1.png")


def report_error_by_comparisons(trials, output_directory):
    print_heading("Error against L: fitted slope", "Sets", *synthetic.FITS)
    panels = {}
    for size in (2, 5):
        curves = panels[size] = synthetic.compute_error_by_comparisons(size, COMPARISONS, trials)
        slopes = [synthetic.fit_slope(COMPARISONS, errors) for errors in curves.values()]
        print_row(f"m = {size}", *(f"{slope:.3f}" for slope in slopes))
    plots.plot_error_by_comparisons(COMPARISONS, panels, output_directory / "paper-error.png")


def report_real_data(data_directory, output_directory):
    print_heading("Table 1", "Data", "n", "m", "Sets", "d_max/d_min")
    panels = {}
    for name, max_iterations in real.ITERATIONS.items():
        events = real.load_events(data_directory, name)
        graph = CountedEvents(events).graph
        items, min_size, max_size, sets, ratio = real.compute_table_1(graph)
        sizes = min_size if min_size == max_size else f"{min_size}–{max_size}"
        print_row(name, f"{items:,}", sizes, f"{sets:,}", f"{ratio:,.1f}")
        panels[name] = real.compute_figure_2(events, graph, max_iterations)

    title = "Figure 2: iterations until the log-likelihood stays within 1e-4 of its limit"
    print_heading(title, "Data", "ASR", "RC or LSR", "Default solver", "Limit")
    for name, (iterations, curves) in panels.items():
        limit = curves[DEFAULT][-1]
        counts = [
            real.find_convergence_iteration(iterations, curve, limit) for curve in curves.values()
        ]
        cells = (f"{n:,}" if n else f"over {iterations[-1]:,}" for n in counts)
        print_row(name, *cells, f"{limit:.4f}")
    plots.plot_figure_2(panels, output_directory / "paper-figure-2.png")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="per panel of Figure 1")
    parser.add_argument("--out", type=Path, default=Path("docs/images"), help="plot directory")
    parser.add_argument("--only", choices=["synthetic", "real"], help="run only this part")
    options = parser.parse_args(arguments)
    if options.trials < 1:
        parser.error(f"--trials must be at least 1, not {options.trials}")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.only != "real":
        report_figure_1(options.trials, options.out)
        report_error_by_comparisons(max(options.trials // 10, 1), options.out)
    if options.only != "synthetic":
        report_real_data(get_data_directory(), options.out)


if __name__ == "__main__":
    main()
