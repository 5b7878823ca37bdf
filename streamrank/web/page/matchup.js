// Outcome probabilities and the score gap of two items: a default pair, until the user selects others.
"use strict";

class MatchupPanel {
  constructor(onChange) {
    this.onChange = onChange;
    this.sides = [0, 1].map((side) => new ItemInput(getElement(`side-${side}`), () => this.handleSelection(side)));
    this.isCardVisible = true; // whether the card's probabilities are entirely in the viewport
    this.reset();
    const observer = new IntersectionObserver(
      (entries) => {
        this.isCardVisible = entries.at(-1).intersectionRatio >= 0.95;
        this.render();
      },
      { threshold: 0.95 },
    );
    observer.observe(getElement("matchup-sides"));
    getElement("close-odds").addEventListener("click", () => {
      this.isOddsBarEnabled = false;
      this.render();
    });
  }

  get items() {
    return this.sides.map((side) => side.item);
  }

  get isEditing() {
    return this.sides.some((side) => side.input === document.activeElement);
  }

  reset() {
    for (const side of this.sides) side.setItem("");
    this.isUserSelected = this.isOddsBarEnabled = false;
    this.nextSide = 0;
    this.response = null;
  }

  /** Assigns an item from the table to the two sides alternately. */
  selectItem(item) {
    const side = this.items.includes(item) ? this.items.indexOf(item) : this.nextSide;
    this.sides[side].setItem(item);
    this.isOddsBarEnabled = true;
    this.handleSelection(side);
  }

  handleSelection(side) {
    this.isUserSelected = true;
    this.nextSide = 1 - side;
    this.render();
    this.onChange();
  }

  /** Makes `item` the first side, and keeps a selected opponent. */
  setFirstItem(item) {
    this.isOddsBarEnabled = false;
    if (!this.isUserSelected || this.items.includes(item)) return;
    this.sides[0].setItem(item);
    this.nextSide = 1;
    this.render();
  }

  /** Uses the first two distinct `candidates`, unless the user has selected a pair or is about to. */
  setDefaultPair(candidates) {
    if (this.isUserSelected || (this.isEditing && this.items.every(Boolean))) return;
    const pair = [...new Set(candidates)];
    this.sides.forEach((side, index) => side.setItem(pair[index] ?? ""));
  }

  /** Returns the argument of `setResponse`. `top` is the board's summary. */
  async fetchResponse(awaitCurrent, board, top) {
    for (const side of this.sides) await side.resolveText(awaitCurrent, board);
    const [first, second] = this.items;
    if (!first || !second || first === second) return null;
    const requests = [fetchJson("outcome_probabilities", { board, first, second }), fetchItemJson("compare", { board, a: first, b: second })];
    const [outcomes, comparison] = await awaitCurrent(Promise.all(requests));
    return { items: [first, second], outcomes, comparison, top };
  }

  setResponse(response) {
    this.response = response;
    this.render();
  }

  /** Shows the probabilities only if `response` is for the current pair. */
  render() {
    const isCurrent = this.response?.items.every((item, side) => item === this.items[side]);
    const { outcomes, comparison, top } = isCurrent ? this.response : {};
    const isKnown = outcomes?.unknown.length === 0;
    const { win = 0.5, draw = 0, loss = 0.5 } = isKnown ? outcomes : {};
    [win, loss].forEach((probability, side) => {
      for (const id of [`probability-${side}`, `odds-${side}`]) setText(getElement(id), isKnown ? formatPercent(probability) : "–");
      setText(getElement(`odds-item-${side}`), this.items[side] ?? this.sides[side].unresolvedText);
    });
    [win, draw, loss].forEach((probability, index) => {
      getElement("probability-bar").children[index].style.flexGrow = 100 * probability;
    });
    setText(getElement("draw-probability"), draw ? `draw ${formatPercent(draw)}` : "");
    getElement("draw-share").hidden = !draw;
    getElement("probability-bar").style.visibility = isKnown ? "" : "hidden";
    const caveat = this.describeCaveat(outcomes);
    setText(getElement("matchup-note"), caveat || describeOdds(top));
    setText(getElement("odds-note"), [draw && `Draw ${formatPercent(draw)}.`, caveat].filter(Boolean).join(" ") || "Win probability.");
    getElement("odds-bar").hidden = !this.isOddsBarEnabled || this.isCardVisible;
    this.renderComparison(comparison?.comparable ? comparison : null);
  }

  /** Returns why there are no probabilities, or the condition under which they hold, or "". */
  describeCaveat(outcomes) {
    const [first, second] = this.items;
    const unresolved = this.sides.map((side) => side.describeUnresolvedText()).find(Boolean);
    if (unresolved) return unresolved;
    const isSearching = this.sides.some((side) => side.unresolvedText);
    if (!isSearching && (!first || !second || first === second)) return "Select two different items.";
    if (!outcomes) return "Waiting for the service's response.";
    if (outcomes.unknown.length) return `This board has no item “${outcomes.unknown[0]}”.`;
    if (!outcomes.comparable) return "No comparisons connect these items, so only the prior relates them.";
    return "no_choice" in outcomes ? `If one is chosen. Neither is, ${formatPercent(outcomes.no_choice)} of the time.` : "";
  }

  renderComparison(comparison) {
    getElement("comparison").hidden = !comparison;
    if (!comparison) return;
    const { a, b, gap, se, probability, cautious } = comparison;
    const isTied = Math.abs(gap) < 10 ** -getScoreDigits(se) / 2; // the displayed gap is 0
    setText(getElement("gap"), formatScore(Math.abs(gap), se));
    setText(getElement("stronger-item"), isTied ? "neither" : gap < 0 ? b : a);
    getElement("stronger-item").dataset.side = isTied ? "" : Number(gap < 0);
    const confidence = Math.max(probability, 1 - probability);
    const text = cautious ? `at least ${Math.min(Math.floor(100 * confidence), 99)}%` : formatPercent(confidence);
    setText(getElement("confidence"), se === null || isTied ? "–" : text);
  }
}

/** Returns what the probabilities mean on the board with the summary `top`. */
function describeOdds(top) {
  const condition = top.coefficients ? ", at equal feature values" : "";
  const forecast = top.half_life === "auto" ? " The forecast also uses each item's activity and uncertainty." : "";
  return `Win probability of each item${condition}.${forecast}`;
}
