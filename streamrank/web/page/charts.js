// Time series charts of the status readings: throughput, lag, score error and log-loss.
"use strict";

const CHART_WINDOW_SECONDS = 300;
const MIN_LOG_SCALE_VALUE = 1e-9;
const AXIS_FONT_FAMILY = "Inter, system-ui, sans-serif";

const createColorGetter = (name, alpha = "") => () => getComputedStyle(document.body).getPropertyValue(name) + alpha;

class TimeSeriesChart {
  constructor(field, title, unit, format, scale) {
    Object.assign(this, { field, unit, format, scale });
    this.valueLabel = createElement("span", "–", "value");
    this.caption = createElement("span", unit, "note");
    this.canvas = createElement("div", "", "canvas");
    const card = createElement("div", "", "card chart");
    const header = createElement("p");
    card.id = `chart-${field}`;
    header.append(this.valueLabel, this.caption);
    this.startLabel = createElement("span");
    const timeAxis = createElement("p", "", "time-axis");
    this.endLabel = createElement("span", "now");
    timeAxis.append(this.startLabel, this.endLabel);
    card.append(createElement("h2", title), header, this.canvas, timeAxis);
    getElement("charts").append(card);
    this.plot = new uPlot(this.buildOptions(), [[], []], this.canvas);
    new ResizeObserver(() => this.plot.setSize(this.getSize())).observe(this.canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw());
  }

  getSize() {
    return { width: this.canvas.clientWidth || 200, height: this.canvas.clientHeight || 62 };
  }

  buildOptions() {
    return {
      ...this.getSize(),
      padding: [7, 0, 6, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: { x: { time: false, range: (plot, minTime) => [Math.min(minTime, -1), 0] }, y: this.scale },
      series: [
        {},
        {
          stroke: createColorGetter("--accent"),
          fill: createColorGetter("--accent", "14"),
          width: 1.5,
          spanGaps: true,
          points: { show: false },
        },
      ],
      axes: [
        { show: false },
        {
          stroke: createColorGetter("--text-muted"),
          font: `10px ${AXIS_FONT_FAMILY}`,
          ticks: { show: false },
          side: 1,
          size: 36,
          gap: 5,
          grid: { stroke: createColorGetter("--surface-muted"), width: 1 },
          splits: (plot, index, low, high) => [low, high],
          filter: (plot, splits) => splits,
          values: (plot, splits) => splits.map(this.format),
        },
      ],
      hooks: { setCursor: [() => this.updateLabels()] },
    };
  }

  render(readings, now) {
    this.endTime = null;
    const values = readings.map(({ [this.field]: value }) =>
      this.scale.distr && value !== null ? Math.max(value, MIN_LOG_SCALE_VALUE) : value,
    );
    this.plot.setData([readings.map((reading) => reading.time - now), values]);
    this.updateLabels();
  }

  /** Shows the reading under the cursor or, without a cursor, the last non-null reading. */
  updateLabels() {
    const [times, values] = this.plot.data;
    const cursorIndex = this.plot.cursor.idx ?? null;
    const value = cursorIndex === null ? values.findLast((entry) => entry !== null) : values[cursorIndex];
    const formatOffset = (seconds) => `${formatDuration(-seconds)} ${this.endTime ? "earlier" : "ago"}`;
    setText(this.startLabel, times.length > 1 ? formatOffset(times[0]) : "");
    setText(this.endLabel, this.endTime ?? "now");
    setText(this.valueLabel, value == null ? "–" : this.format(value));
    setText(this.caption, cursorIndex === null ? this.unit : formatOffset(times[cursorIndex]));
  }
}

class ChartPanel {
  constructor() {
    const zeroBasedScale = { range: (plot, low, high) => [0, roundUpToStep(Math.max(high ?? 0, 1))] };
    const tenthsScale = {
      range: (plot, low, high) => [Math.floor((low ?? 0) * 10) / 10, Math.floor((high ?? 0.9) * 10 + 1) / 10],
    };
    const logScale = {
      distr: 3,
      range: (plot, low, high) => [
        10 ** Math.floor(Math.log10(low ?? 1e-6) - 0.5),
        10 ** Math.ceil(Math.log10(high ?? 0.1) + 0.5),
      ],
    };
    this.readings = [];
    this.charts = [
      new TimeSeriesChart("throughput", "Throughput", "events per second", formatCompact, zeroBasedScale),
      (this.lagChart = new TimeSeriesChart("lag", "Lag", "records unread", formatCompact, zeroBasedScale)),
      new TimeSeriesChart("error", "Convergence", "largest score error", formatScientific, logScale),
      new TimeSeriesChart("log_loss", "Log-loss", "per choice", (loss) => formatFixed(loss, 3), tenthsScale),
    ];
  }

  get lastReadingTime() {
    return this.readings.at(-1)?.time ?? 0;
  }

  /** Labels the right edge with the time of the last reading instead of "now". */
  freeze() {
    if (!this.readings.length) return;
    for (const chart of this.charts) {
      chart.endTime = new Date(1000 * this.lastReadingTime).toLocaleTimeString();
      chart.updateLabels();
    }
  }

  render({ readings, time, lag_unit }) {
    const newReadings = readings.filter((reading) => reading.time > this.lastReadingTime);
    this.readings = [...this.readings, ...newReadings].filter((reading) => reading.time > time - CHART_WINDOW_SECONDS);
    this.lagChart.unit = `${lag_unit} unread`;
    for (const chart of this.charts) chart.render(this.readings, this.lastReadingTime);
  }
}

/** Returns the smallest of 1, 2 or 5 times a power of ten that is at least `size`. */
function roundUpToStep(size) {
  const power = 10 ** Math.floor(Math.log10(size));
  return [1, 2, 5, 10].find((factor) => factor * power >= size) * power;
}
