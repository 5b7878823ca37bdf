"""Plots of the paper's curves, as palette PNG files."""

import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.paper.synthetic import fit_slope


def _get_style(name):
    if name.startswith("default"):
        return {"color": "#009e73", "linestyle": "--"}
    return {"color": "#0072b2"} if name == "ASR" else {"color": "#d55e00", "linestyle": "-."}


def _create_panels(rows, columns):
    figure = Figure(figsize=(9, 3.6 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns).ravel()


def _save_figure(figure, path, columns=3):
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=columns, frameon=False)
    figure.savefig(buffer := io.BytesIO(), dpi=100)
    Image.open(buffer).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path)


def plot_figure_1(panels, path):
    figure, grid = _create_panels(2, 2)
    for axes, ((topology, size), curves) in zip(grid, panels.items(), strict=True):
        for name, (errors, _) in curves.items():
            axes.loglog(np.arange(1, len(errors)), errors[1:], label=name, **_get_style(name))
        axes.set(title=f"{topology}, m = {size}", xlabel="iteration", ylabel="L1 error")
    _save_figure(figure, path)


def plot_figure_2(panels, path):
    figure, grid = _create_panels(1, len(panels))
    for axes, (title, (iterations, curves)) in zip(grid, panels.items(), strict=True):
        for name, curve in curves.items():
            axes.semilogx(iterations, curve, label=name, **_get_style(name))
        axes.set(title=title, xlabel="iteration")
    grid[0].set_ylabel("log-likelihood per comparison")
    _save_figure(figure, path, columns=2)


def plot_error_by_comparisons(comparisons, panels, path):
    figure, grid = _create_panels(1, len(panels))
    for axes, (size, curves) in zip(grid, panels.items(), strict=True):
        for name, errors in curves.items():
            label = f"{name}: slope {fit_slope(comparisons, errors):.3f}"
            axes.loglog(comparisons, errors, marker="o", label=label, **_get_style(name))
        axes.set(title=f"random, m = {size}", xlabel="L", ylabel="total-variation error")
    _save_figure(figure, path, columns=1)
