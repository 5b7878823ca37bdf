// A combobox for an item id. The service's search suggests from all items, and ignores case and accents.
// It is a textarea so that a long id wraps. A datalist would filter the suggestions again, by accent.
"use strict";

const SUGGESTION_COUNT = 8;

class ItemInput {
  /** Calls `onChange` after the user types or selects a suggestion. */
  constructor(input, onChange) {
    Object.assign(this, { input, onChange, list: getElement(input.getAttribute("aria-controls")) });
    this.setItem("");
    input.addEventListener("focus", () => input.select());
    input.addEventListener("input", () => {
      Object.assign(this, { item: null, search: null, isOpen: true, activeIndex: -1, isSubmitted: false });
      onChange();
    });
    input.addEventListener("blur", () => {
      if (this.item !== null) this.setItem(this.item);
      this.setOpen(false);
    });
    input.addEventListener("keydown", (event) => this.handleKey(event));
    this.list.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in `input`
    this.list.addEventListener("click", (event) => {
      this.selectSuggestion([...this.list.children].indexOf(event.target.closest("li")));
    });
  }

  /** The typed text, if it identifies no item yet. */
  get unresolvedText() {
    return this.item === null ? this.input.value.trim() : "";
  }

  setItem(item) {
    this.item = item; // null while typed text identifies no item
    this.search = null; // the search response for the typed text
    this.isSubmitted = false; // whether Enter was pressed before that response arrived
    if (this.input.value !== item) this.input.value = item;
    this.setOpen(false);
  }

  /** Resolves the typed text to the id that equals it: exactly, or else as the only one but for case and accents. */
  async resolveText(awaitCurrent, board) {
    const q = this.unresolvedText;
    if (!q) return;
    const search = await awaitCurrent(fetchJson("search", { board, q, limit: SUGGESTION_COUNT }));
    // The suggestions keep their order while the user chooses among them.
    if (!this.isOpen || !this.search?.items.length) this.search = search;
    const firstItem = search.items[0]?.item;
    if (firstItem === q || search.equal_count === 1 || (this.isSubmitted && firstItem)) this.item = firstItem;
    if (this.item !== null && (this.isSubmitted || document.activeElement !== this.input)) this.setItem(this.item);
    this.isSubmitted = false;
    this.renderSuggestions();
  }

  /** Explains why the typed text identifies no item. Returns "" before the search has responded. */
  describeUnresolvedText() {
    if (!this.unresolvedText || !this.search) return "";
    const { total } = this.search;
    if (!total) return `This board has no item “${this.unresolvedText}”.`;
    return `“${this.unresolvedText}” matches ${formatCount(total, "item")}. Select ${total === 1 ? "it" : "one"}.`;
  }

  handleKey(event) {
    if (event.isComposing) return;
    const count = this.search?.items.length ?? 0;
    if (event.key === "Enter") {
      this.isSubmitted = !this.search;
      this.selectSuggestion(Math.max(this.activeIndex, 0));
    } else if (event.key === "Escape") {
      this.setOpen(false);
    } else if (count && (event.key === "ArrowDown" || event.key === "ArrowUp")) {
      this.activeIndex = (event.key === "ArrowDown" ? this.activeIndex + 1 : Math.max(this.activeIndex, 0) + count - 1) % count;
      this.setOpen(true);
      this.list.children[this.activeIndex].scrollIntoView({ block: "nearest" });
    } else {
      return;
    }
    event.preventDefault();
  }

  selectSuggestion(index) {
    const row = this.search?.items[index];
    if (!row) return;
    this.setItem(row.item);
    this.onChange();
  }

  setOpen(isOpen) {
    this.isOpen = isOpen;
    if (!isOpen) this.activeIndex = -1;
    this.renderSuggestions();
  }

  renderSuggestions() {
    const rows = this.isOpen ? (this.search?.items ?? []) : [];
    setTextRows(this.list, "li", ["bdi", "span"], rows.map(({ item, rank }) => [item, `#${formatInteger(rank)}`]));
    [...this.list.children].forEach((option, index) => {
      Object.assign(option, { id: `${this.list.id}-${index}`, role: "option", ariaSelected: index === this.activeIndex });
      option.lastChild.className = "note";
    });
    this.list.hidden = !rows.length;
    this.input.ariaExpanded = rows.length > 0;
    this.input.setAttribute("aria-activedescendant", this.list.children[this.activeIndex]?.id ?? "");
  }
}
