// The cards for a board's model settings and feature coefficients.
"use strict";

const MAX_DISPLAY_SLOTS = 8;
const DURATION_UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];

/** Formats the snapshot's `half_life`: seconds, "auto", or null without decay. */
function formatHalfLife(halfLife) {
  if (typeof halfLife !== "number") return halfLife ?? "none";
  const units = DURATION_UNITS.filter(([, seconds]) => seconds <= Math.max(halfLife, 1));
  // Use the largest unit in which two decimals are exact, so that "100m" is not shown as 1.67 hours.
  const [unit, seconds] = units.find(([, seconds]) => (100 * halfLife) % seconds === 0) ?? units.at(-1);
  return new Intl.NumberFormat("en", { style: "unit", unit, unitDisplay: "long", maximumSignificantDigits: 10 }).format(halfLife / seconds);
}

/** Renders the board's summary `top`, or clears both cards for null. */
function renderModelCards(top) {
  renderCoefficients(Object.entries(top?.coefficients ?? {}));
  if (!top) return setDefinitions(getElement("model"), []);
  const multipliers = top.positions?.slice(0, MAX_DISPLAY_SLOTS).map((multiplier) => `×${formatFixed(multiplier, 2)}`);
  setDefinitions(getElement("model"), [
    ["Estimator", top.estimator],
    ["Likelihood", top.likelihood],
    ["Prior", formatSignificant(top.prior)],
    ["Half-life", "half_life" in top && formatHalfLife(top.half_life)],
    ["Solver", top.convergence.converged ? "converged" : "tracking"],
    ["Unlinked groups", top.components > 1 && formatInteger(top.components)],
    ["Display slots", multipliers && multipliers.join(" ") + (multipliers.length < top.positions.length ? " …" : "")],
    ["No-choice score", "no_choice_score" in top && formatFixed(top.no_choice_score, 2)],
    ["Draw, equal sides", "even_draw_probability" in top && formatPercent(top.even_draw_probability)],
    ["Version", formatInteger(top.version)],
  ]);
}

function renderCoefficients(coefficients) {
  const fields = coefficients.map(([name, { value, se, relative, identified }]) => {
    const margin = se === null ? "" : ` ±${formatMagnitude(Z95 * se, 2)}`;
    const text = `${value < 0 ? "−" : "+"}${formatMagnitude(Math.abs(value), 3)}${margin}`;
    return [relative ? `${name}:relative` : name, identified ? text : "not identified"];
  });
  getElement("features").hidden = !fields.length;
  setDefinitions(getElement("coefficients"), fields);
  const sentences = [
    coefficients.some(([, { se }]) => se !== null) ? "Score per unit, with 95% intervals." : "Score per unit.",
    coefficients.some(([, { relative }]) => relative) && "A relative feature is first divided by the event's total + 1.",
    "The ranking is at equal feature values.",
  ];
  setText(getElement("coefficients-note"), sentences.filter(Boolean).join(" "));
}
