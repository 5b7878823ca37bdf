// Pages of the ranking or of the search results, and the jump to a rank.
"use strict";

const PAGE_SIZE = 20;
const MAX_PAGE = Math.floor(2 ** 31 / PAGE_SIZE); // the API's limit on `offset`

const getPageOfRank = (rank) => Math.max(Math.ceil(rank / PAGE_SIZE), 1);

/** Returns {rows, total, page, q} for `route`; the last page if the route is beyond it. `top` has the first rows. */
async function fetchPage(board, route, top) {
  const q = route.q?.trim();
  const fetchRows = async (page) => {
    const [offset, limit] = [(page - 1) * PAGE_SIZE, PAGE_SIZE];
    if (!q && Math.min(offset + limit, top.item_count) <= top.items.length) {
      return { rows: top.items.slice(offset, offset + limit), total: top.item_count, page };
    }
    const body = await (q ? fetchJson("search", { board, q, offset, limit }) : fetchJson("top", { board, offset, limit }));
    return { rows: body.items, total: q ? body.total : body.item_count, page, q };
  };
  const page = route.rank && !q ? getPageOfRank(route.rank) : (route.page ?? 1);
  const result = await fetchRows(Math.min(page, q ? MAX_PAGE : getPageOfRank(top.item_count)));
  return result.rows.length || result.page === 1 ? result : fetchRows(getPageOfRank(result.total));
}

class Pager {
  constructor(onPage, onJump) {
    this.targetPages = new Map(); // by button id; only for the enabled buttons
    for (const button of document.querySelectorAll("#pager > button")) {
      button.addEventListener("click", () => {
        const page = this.targetPages.get(button.id);
        if (!page) return;
        this.render({ page, total: this.total }); // a second click may precede the response
        onPage(page);
      });
    }
    const input = getElement("jump-rank");
    input.addEventListener("input", () => {
      input.setCustomValidity(parsePositiveInteger(input.value) ? "" : "Enter a rank: a whole number of 1 or more.");
    });
    getElement("jump").addEventListener("submit", (event) => {
      event.preventDefault();
      onJump(parsePositiveInteger(input.value));
      event.target.reset();
    });
  }

  /** Renders the controls for a result of `fetchPage`, or hides them for null. */
  render(result) {
    getElement("pager").hidden = !result || result.total <= PAGE_SIZE;
    if (!result) return;
    const { page } = result;
    this.total = result.total;
    const lastPage = getPageOfRank(this.total);
    const targets = { "first-page": 1, "previous-page": page - 1, "next-page": page + 1, "last-page": lastPage };
    this.targetPages = new Map(Object.entries(targets).filter(([, target]) => target !== page && target >= 1 && target <= lastPage));
    // The `disabled` attribute would remove the focus.
    for (const id of Object.keys(targets)) getElement(id).ariaDisabled = !this.targetPages.has(id);
  }
}

/** Returns the text below the table, for a result of `fetchPage`. */
function describePage({ rows, total, page, q }, top, rank) {
  if (!rows.length) return "";
  const [first, last] = [1, rows.length].map((number) => formatInteger((page - 1) * PAGE_SIZE + number));
  const intervals = top.order === "lower" ? "Bars are 95% intervals, ranked by their lower end." : "Bars are 95% intervals.";
  const sentences = [
    !q && rank > total && `There is no rank ${formatInteger(rank)}.`,
    `${first === last ? first : `${first}–${last}`} of ${formatInteger(total)}${q ? " matching" : ""}.`,
    rows.some((row) => row.se !== null) ? intervals : "Intervals have not been computed.",
    rows.some((row) => row.component !== top.items[0]?.component) && "No comparisons connect a tagged group to the item ranked first.",
  ];
  return sentences.filter(Boolean).join(" ");
}
