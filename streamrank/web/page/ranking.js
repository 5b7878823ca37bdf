// The table: a row per item, with its score and 95% interval on a shared axis.
"use strict";

const REORDER_ANIMATION = { duration: 500, easing: "ease-in-out" };

class RankingTable {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.rowElements = new Map();
    this.axis = null;
    this.maxNameLength = 0; // decreases only when the table is cleared, so that the column width is stable
  }

  /** Renders `rows` of `board`. A row outside `mainComponent` is tagged with its component number. */
  render(board, rows, mainComponent, moves) {
    const body = getElement("rows");
    const previousOffsets = new Map([...body.children].map((tr) => [tr, tr.offsetTop]));
    this.rowElements = new Map(rows.map(({ item }) => [item, this.rowElements.get(item) ?? this.createRow(board, item)]));
    getElement("table").hidden = !rows.length;
    if (rows.length) this.fitAxis(rows);
    else this.maxNameLength = 0;
    const digits = Math.max(...rows.map((row) => getScoreDigits(row.se)));
    for (const row of rows) {
      this.updateRow(this.rowElements.get(row.item), row, digits, row.component !== mainComponent, moves.get(row.item));
    }
    const retained = [...this.rowElements.values()];
    setChildren(body, retained);
    const getMaxLength = (cell) => Math.max(0, ...retained.map((tr) => tr.querySelector(cell).textContent.length));
    getElement("table").style.setProperty("--rank-chars", Math.max(getMaxLength(".rank"), 2));
    getElement("table").style.setProperty("--range-chars", Math.max(getMaxLength(".range"), 7));
    this.maxNameLength = Math.max(this.maxNameLength, getMaxLength(".name a"));
    getElement("table").style.setProperty("--name-chars", this.maxNameLength);
    this.animateReorder(previousOffsets);
  }

  highlightItems(sides) {
    for (const [item, tr] of this.rowElements) {
      if (sides.includes(item)) tr.dataset.side = sides.indexOf(item);
      else delete tr.dataset.side;
      tr.querySelector("button").ariaPressed = sides.includes(item);
    }
  }

  /** Marks the row with `rank`, if any, as the target of a jump, and returns its link. */
  markRank(rank) {
    for (const tr of this.rowElements.values()) tr.classList.toggle("target", tr.dataset.rank === String(rank));
    return document.querySelector("#rows .target a");
  }

  createRow(board, item) {
    const tr = getElement("row").content.firstElementChild.cloneNode(true);
    setItemLink(tr.querySelector("a"), board, item, "row");
    tr.querySelector("button").ariaLabel = `Compare ${item}`;
    tr.querySelector("button").dataset.focusKey = `select:${item}`;
    tr.addEventListener("click", (event) => event.target.closest("a") || this.onSelect(item));
    return tr;
  }

  updateRow(tr, row, digits, isDisconnected, move) {
    const getCell = (selector) => tr.querySelector(selector);
    const { low, high } = this.axis;
    const toPercent = (length) => `${(100 * length) / (high - low)}%`;
    const margin = Z95 * (row.se ?? 0);
    tr.dataset.rank = row.rank;
    setText(getCell(".rank"), formatInteger(row.rank));
    setText(getCell(".move"), move ? formatRankChange(move) : "");
    getCell(".move").className = `move ${move?.isUp ? "up" : "down"}`;
    setText(getCell(".tag"), `group ${row.component + 1}`);
    getCell(".tag").hidden = !isDisconnected;
    getCell(".interval").style.left = toPercent(row.score - margin - low);
    getCell(".interval").style.width = toPercent(2 * margin);
    getCell(".point").style.left = toPercent(row.score - low);
    setText(getCell(".score b"), formatFixed(row.score, digits));
    setText(getCell(".score span"), formatMargin(row.se, digits));
    setText(getCell(".range"), formatRankRange(row));
    setText(getCell(".count"), formatComparisons(row.comparisons));
  }

  /** Rescales the axis, unless it contains all intervals and they span over 75% of it. */
  fitAxis(rows) {
    const minBound = Math.min(...rows.map((row) => row.score - Z95 * (row.se ?? 0)));
    const maxBound = Math.max(...rows.map((row) => row.score + Z95 * (row.se ?? 0)));
    const [axis, spread] = [this.axis, Math.max(maxBound - minBound, 0.04)];
    if (axis && axis.low <= minBound && maxBound <= axis.high && spread > 0.75 * (axis.high - axis.low)) return;
    const span = 1.12 * spread;
    const low = (minBound + maxBound - span) / 2;
    const step = roundUpToStep(span / 6);
    this.axis = { low, high: low + span };
    const [labels, gridLines] = [[], []];
    for (let tick = Math.ceil(low / step); tick * step <= low + span; tick++) {
      const position = `${(100 * (tick * step - low)) / span}%`;
      labels.push(createElement("span", formatFixed(tick * step, Math.max(-Math.floor(Math.log10(step)), 0))));
      labels.at(-1).style.left = position;
      gridLines.push(`linear-gradient(var(--surface-muted) 0 0) ${position} 0 / 1px 100% no-repeat`);
    }
    getElement("axis").replaceChildren(...labels);
    getElement("table").style.setProperty("--grid", gridLines.join());
  }

  animateReorder(previousOffsets) {
    if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
    const shifts = [...previousOffsets].filter(([tr]) => tr.isConnected).map(([tr, top]) => [tr, top - tr.offsetTop]);
    for (const [tr, shift] of shifts) {
      if (shift) tr.animate({ transform: [`translateY(${shift}px)`, "none"] }, REORDER_ANIMATION);
    }
  }
}
