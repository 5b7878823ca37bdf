// DOM helpers and number formats. Strings enter the DOM only through textContent, never as HTML.
"use strict";

const Z95 = 1.96;

const getElement = (id) => document.getElementById(id);

function createElement(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** Sets the text only if it differs, to preserve the selection and a screen reader's position. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Sets the children of `parent`, without moving the one that has the focus: a move would blur it. */
function setChildren(parent, children) {
  const retained = new Set(children);
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] === child) return;
    if (!child.contains(document.activeElement)) parent.insertBefore(child, parent.children[index] ?? null);
    else while (parent.children[index] !== child) parent.append(parent.children[index]);
  });
}

/** Gives `parent` one child per entry of `rows`, with one `cellTags` element per text. Reuses elements. */
function setTextRows(parent, rowTag, cellTags, rows) {
  while (parent.children.length > rows.length) parent.lastChild.remove();
  rows.forEach((texts, index) => {
    if (!parent.children[index]) parent.appendChild(createElement(rowTag)).append(...cellTags.map((tag) => createElement(tag)));
    texts.forEach((text, column) => setText(parent.children[index].children[column], text));
  });
}

/** Fills a description list from [name, value] pairs, omitting those without a value. */
const setDefinitions = (list, fields) => setTextRows(list, "div", ["dt", "dd"], fields.filter(([, value]) => value));

const createFormatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => format(value).replace("-", "−");
};
const formatInteger = createFormatter({ maximumFractionDigits: 0 });
const formatSignificant = createFormatter({ maximumSignificantDigits: 3 });
const formatCompact = createFormatter({ notation: "compact", maximumSignificantDigits: 3 });
const formatFixed = (value, digits) => value.toFixed(digits).replace(/^-(?=[0.]+$)/, "").replace("-", "−");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatScientific = (value) => (value >= 0.01 ? formatSignificant(value) : value.toExponential(0).replace("-", "−"));
const formatPercent = (ratio) => (ratio > 0.995 ? ">99%" : ratio < 0.005 ? "<1%" : `${formatInteger(100 * ratio)}%`);

const formatComparisons = (count) => (count < 1e5 ? formatInteger : formatCompact)(count);
const formatMargin = (se, digits) => (se === null ? "" : `±${formatFixed(Z95 * se, digits)}`);
const getScoreDigits = (se) => ((se ?? 1) < 0.01 ? 3 : 2);

function formatScore(score, se) {
  return `${formatFixed(score, getScoreDigits(se))} ${formatMargin(se, getScoreDigits(se))}`.trim();
}

function formatRankRange({ best_rank: best, worst_rank: worst }) {
  return best === null ? "–" : best === worst ? formatInteger(best) : `${formatInteger(best)}–${formatInteger(worst)}`;
}

/** Formats a non-negative number of any magnitude with `digits` significant digits. */
function formatMagnitude(value, digits) {
  if (value && (value < 1e-3 || value >= 1e6)) return value.toExponential(digits - 1).replace("-", "−");
  const text = value.toPrecision(digits);
  return text.includes("e") ? formatInteger(Number(text)) : text;
}

function formatDuration(seconds) {
  if (seconds < 90) return `${formatInteger(Math.max(seconds, 0))} s`;
  if (seconds < 5400) return `${formatInteger(seconds / 60)} min`;
  return seconds < 129600 ? `${formatInteger(seconds / 3600)} h` : `${formatInteger(seconds / 86400)} days`;
}
