// Rank changes among the top rows, over the last MOVER_WINDOW_SECONDS that this page has polled.
"use strict";

const MOVER_WINDOW_SECONDS = 30;
const MAX_MOVERS = 5;

const formatRankChange = ({ isUp, distance }) => `${isUp ? "▲" : "▼"} ${distance ?? ""}`.trim();

class MoversPanel {
  constructor() {
    this.history = [];
    this.entries = new Map();
  }

  /** Records the ranks of `rows` at time `now`, and returns the rank changes by item id. */
  recordRanks(board, rows, now) {
    this.history.push({ time: now, ranks: new Map(rows.map((row) => [row.item, row.rank])) });
    while (this.history.length > 2 && this.history[1].time <= now - MOVER_WINDOW_SECONDS) this.history.shift();
    const { time: startTime, ranks } = this.history[0];
    const moves = new Map();
    for (const { item, rank } of rows) {
      const previousRank = ranks.get(item);
      if (previousRank === rank) continue;
      const distance = previousRank === undefined ? null : Math.abs(previousRank - rank);
      // The log scale weights top ranks more. A new item's previous rank is taken as ranks.size + 1.
      const magnitude = Math.abs(Math.log((previousRank ?? ranks.size + 1) + 4) - Math.log(rank + 4));
      moves.set(item, { item, rank, previousRank, distance, magnitude, isUp: !(previousRank < rank) });
    }
    this.render(board, [...moves.values()].sort((a, b) => b.magnitude - a.magnitude).slice(0, MAX_MOVERS));
    const seconds = now - startTime < MOVER_WINDOW_SECONDS ? now - startTime : Math.round((now - startTime) / 10) * 10;
    setText(getElement("movers-window"), seconds >= 1 ? `last ${formatDuration(seconds)}` : "");
    return moves;
  }

  render(board, moves) {
    this.entries = new Map(moves.map(({ item }) => [item, this.entries.get(item) ?? this.createEntry(board, item)]));
    for (const move of moves) {
      const [change, , ranks] = this.entries.get(move.item).children;
      setText(change, formatRankChange(move));
      change.className = move.isUp ? "up" : "down";
      setText(ranks, move.previousRank ? `${move.previousRank} → ${move.rank}` : `now ${move.rank}`);
    }
    setChildren(getElement("movers"), [...this.entries.values()]);
    getElement("no-movers").hidden = moves.length > 0;
  }

  createEntry(board, item) {
    const entry = createElement("li");
    entry.append(createElement("span"), setItemLink(createElement("a"), board, item, "mover"), createElement("span"));
    return entry;
  }
}
