// One item: its current row, and the history of its score and rank.
"use strict";

const { format: formatDate } = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const formatTime = (seconds) => formatDate(1000 * seconds);

/** Returns {row, history}, or null if `item` is unknown or hidden. */
async function fetchItem(board, item) {
  const [row, history] = await Promise.all(["item", "history"].map((route) => fetchItemJson(route, { board, item })));
  return row && history && { row, history };
}

class ItemView {
  constructor() {
    this.history = null;
    this.charts = new HistoryCharts(() => this.renderReading());
  }

  /** Shows `message` instead of an item. */
  clear(message) {
    this.history = null;
    setText(getElement("no-item"), message);
    this.setItemVisible(false);
  }

  setItemVisible(isVisible) {
    getElement("no-item").hidden = isVisible;
    getElement("item-fields").hidden = getElement("history").hidden = !isVisible;
  }

  /** Renders a result of `fetchItem`. `top` is the board's summary, with its first rows. */
  render({ row, history }, top) {
    this.setItemVisible(true);
    setDefinitions(getElement("item-fields"), [
      ["Rank", formatInteger(row.rank)],
      ["Score", formatScore(row.score, row.se)],
      ["Rank range", formatRankRange(row)],
      ["Compared", formatComparisons(row.comparisons)],
      ["Click rate", "click_rate" in row && `${formatSignificant(100 * row.click_rate)}%`],
      ["Unlinked group", row.component !== top.items[0]?.component && `${row.component + 1} of ${formatInteger(top.components)}`],
    ]);
    const { times, tracked_ranks: trackedRanks, items: [series] } = history;
    const indices = [...times.keys()].filter((index) => series.ranks[index] !== null);
    this.history = { times, series };
    const hasHistory = indices.length > 1;
    getElement("history-charts").hidden = getElement("history-values").hidden = !hasHistory;
    if (hasHistory) this.charts.render(times, series);
    const formatPoint = (index) => [formatTime(times[index]), formatInteger(series.ranks[index]), formatScore(series.scores[index], series.se[index])];
    setTextRows(getElement("history-rows"), "tr", ["td", "td", "td"], indices.toReversed().map(formatPoint));
    const limit = `History is kept for the top ${formatInteger(trackedRanks)} items`;
    const sentences = hasHistory
      ? [
          series.se.some((se) => se !== null) && "The band is the 95% interval.",
          "Times are those of publication, in your time zone.",
          indices.length < times.length && `${limit}: a gap has no record of this one.`,
        ]
      : [times.length > 1 ? `${limit}, and has no earlier record of this one.` : "No history has been recorded yet."];
    setText(getElement("history-note"), sentences.filter(Boolean).join(" "));
    this.renderReading();
  }

  /** Shows the point under the cursor or, without a cursor, the last point. */
  renderReading() {
    if (!this.history) return;
    const { times, series } = this.history;
    const index = Math.min(this.charts.cursorIndex ?? Infinity, times.length - 1);
    const rank = series.ranks[index];
    const value = rank === null ? "not recorded" : `${formatScore(series.scores[index], series.se[index])} · rank\u00a0${formatInteger(rank)}`;
    setText(getElement("history-reading"), `${formatTime(times[index])} · ${value}`);
  }
}
