// Charts of one item's score and rank over time. A null value is a gap.
"use strict";

const SECONDS_PER_DAY = 86400;

const countDecimals = (step) => step.toFixed(6).replace(/0+$/, "").split(".")[1].length;

/** Formats the ticks of a time axis whose step is `step` seconds, with the date where it changes. */
function formatTimeTicks(times, step) {
  const format = (time, options) => new Date(1000 * time).toLocaleString("en", { hourCycle: "h23", ...options });
  const day = { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", second: step < 60 ? "2-digit" : undefined };
  const [fine, coarse] = step < SECONDS_PER_DAY ? [clock, day] : [step < 28 * SECONDS_PER_DAY ? day : { month: "short" }, { year: "numeric" }];
  return times.map((time, index) => {
    const isRepeated = index > 0 && format(time, coarse) === format(times[index - 1], coarse);
    return isRepeated ? format(time, fine) : `${format(time, fine)}\n${format(time, coarse)}`;
  });
}

/** Returns the indices of the values that have no neighbour, and so are on no line. */
function findIsolatedIndices(values) {
  return [...values.keys()].filter((index) => values[index] !== null && values[index - 1] == null && values[index + 1] == null);
}

/** Draws the intervals that the band omits because they have no neighbour. */
function drawIsolatedIntervals(plot) {
  const [times, , highs, lows] = plot.data;
  plot.ctx.fillStyle = createColorGetter("--accent", "50")();
  for (const index of findIsolatedIndices(highs)) {
    const [top, bottom] = [highs, lows].map((values) => plot.valToPos(values[index], "y", true));
    plot.ctx.fillRect(plot.valToPos(times[index], "x", true) - 2 * devicePixelRatio, top, 4 * devicePixelRatio, bottom - top);
  }
}

class HistoryCharts {
  /** Calls `onCursor` when `cursorIndex` may have changed. */
  constructor(onCursor) {
    this.onCursor = onCursor;
    const boundSeries = { stroke: "transparent", points: { show: false } };
    this.scorePlot = this.createPlot("score-chart", {
      series: [boundSeries, boundSeries],
      bands: [{ series: [2, 3], fill: createColorGetter("--accent", "2b") }],
      scale: { range: (plot, low, high) => uPlot.rangeNum(low - 0.005, high + 0.005, 0.08, true) },
      axis: { values: (plot, ticks, axis, space, step) => ticks.map((tick) => formatFixed(tick, countDecimals(step))) },
      hooks: { draw: [drawIsolatedIntervals] },
    });
    this.rankPlot = this.createPlot("rank-chart", {
      scale: { dir: -1, range: (plot, low, high) => [Math.max(low - 0.5 - (high - low) / 10, 0.5), high + 0.5 + (high - low) / 20] },
      axis: {
        incrs: Array.from({ length: 30 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3)),
        space: 22,
        values: (plot, ticks) => ticks.map((tick) => (tick < 1 ? "" : formatComparisons(tick))),
      },
    });
  }

  get cursorIndex() {
    return this.scorePlot.cursor.idx ?? null;
  }

  createPlot(id, { series = [], bands = [], scale, axis, hooks = {} }) {
    const container = getElement(id);
    const getSize = () => ({ width: container.clientWidth || 200, height: container.clientHeight || 100 });
    const accent = createColorGetter("--accent");
    const axisStyle = {
      stroke: createColorGetter("--text-muted"),
      font: `11px ${AXIS_FONT_FAMILY}`,
      ticks: { show: false },
      grid: { stroke: createColorGetter("--surface-muted"), width: 1 },
    };
    const points = { show: false, size: 7, fill: accent, filter: (plot) => findIsolatedIndices(plot.data[1]) };
    const options = {
      ...getSize(),
      padding: [8, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false }, sync: { key: "history" } },
      scales: { x: { range: (plot, start, end) => [Math.min(start, end - 5), end] }, y: scale },
      series: [{}, { stroke: accent, width: 2, points }, ...series],
      bands,
      axes: [
        { ...axisStyle, size: 40, space: 76, values: (plot, ticks, index, space, step) => formatTimeTicks(ticks, step) },
        { ...axisStyle, size: 46, ...axis },
      ],
      hooks: { ...hooks, setCursor: [() => this.rankPlot && this.onCursor()] },
    };
    const plot = new uPlot(options, [[], [], ...series.map(() => [])], container);
    new ResizeObserver(() => plot.setSize(getSize())).observe(container);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
    return plot;
  }

  render(times, { scores, se, ranks }) {
    const getBounds = (sign) => scores.map((score, index) => (se[index] === null ? null : score + sign * Z95 * se[index]));
    this.scorePlot.setData([times, scores, getBounds(1), getBounds(-1)]);
    this.rankPlot.setData([times, ranks]);
  }
}
