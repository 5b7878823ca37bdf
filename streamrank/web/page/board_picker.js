// The list of boards, with a filter if there are more than one response holds.
"use strict";

class BoardPicker {
  constructor(onSelect, onFilter) {
    this.names = [];
    this.listing = null; // the board count and filter text for which `names` was fetched
    getElement("boards").addEventListener("change", (event) => onSelect(event.target.value));
    getElement("board-filter").addEventListener("input", onFilter);
  }

  invalidateNames() {
    this.listing = null;
  }

  async refreshNames(awaitCurrent, count) {
    const q = getElement("board-filter").value;
    if (this.listing?.count === count && this.listing.q === q) return;
    this.names = (await awaitCurrent(fetchJson("boards", { q }))).boards.map((summary) => summary.board);
    this.listing = { count, q };
    if (!q && this.names.length < count) getElement("board-filter").hidden = false;
  }

  render(board) {
    const select = getElement("boards");
    const names = this.names.includes(board) ? this.names : [board, ...this.names];
    // Replacing the options would close an open list.
    if (names.length !== select.length || names.some((name, index) => name !== select[index].value)) {
      select.replaceChildren(...names.map((name) => new Option(name, name)));
    }
    if (select.value !== board) select.value = board;
    // It is never hidden again: a restarting service lists fewer boards for a time.
    if (this.listing && (this.listing.count > 1 || names.length > 1)) getElement("board-selector").hidden = false;
  }
}
