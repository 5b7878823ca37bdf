// The route, which is stored in the URL fragment and so is never sent to a server, and the session history.
"use strict";

const SAVE_POSITION_DELAY_MS = 200; // Safari limits the rate of replaceState

/** Returns {board, item, q, page, rank}. Moves a token in the fragment to sessionStorage. */
function readRoute() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  // URLSearchParams decodes "+" as a space. A token may contain "+", but no space.
  if (fragment.has("token")) storeToken(fragment.get("token").replaceAll(" ", "+"));
  const getText = (name) => fragment.get(name) || null;
  const getInteger = (name) => parsePositiveInteger(fragment.get(name) ?? "");
  const route = { board: getText("board"), item: getText("item"), q: getText("q"), page: getInteger("page"), rank: getInteger("rank") };
  history.replaceState(history.state, "", formatRoute(route));
  return route;
}

/** Parses "1234", "1,234" or "#1234". Returns null for any other text, and for 0. */
function parsePositiveInteger(text) {
  const isValid = /^#?(\d{1,15}|\d{1,3}([, ]\d{3}){1,4})$/.test(text.trim());
  return (isValid && Number(text.replace(/\D/g, ""))) || null;
}

function formatRoute(route) {
  const fragment = String(new URLSearchParams(Object.entries(route).filter(([, value]) => value)));
  return fragment ? `#${fragment}` : location.pathname;
}

/** Makes `link` open the view of `item`. `listName` distinguishes it from other links to the item. */
function setItemLink(link, board, item, listName) {
  link.dataset.focusKey = `${listName}:${item}`;
  return Object.assign(link, { textContent: item, href: formatRoute({ board, item }) });
}

class Router {
  /** Calls `onChange(route)`. `history.state` is {scrollY, focusKey} for a revisited entry, else null. */
  constructor(onChange) {
    this.onChange = onChange;
    this.isPositionPending = false; // true until the route has rendered, when its position is restored
    history.scrollRestoration = "manual"; // the browser would restore it before the data has loaded
    addEventListener("popstate", () => this.openCurrentEntry());
    addEventListener("beforeunload", () => this.savePosition());
    addEventListener("scroll", () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.savePosition(), SAVE_POSITION_DELAY_MS);
    });
    document.addEventListener("click", (event) => {
      const link = event.target.closest("a[href]");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
      event.preventDefault();
      this.pushUrl(link.href);
    });
  }

  openCurrentEntry() {
    this.isPositionPending = true;
    this.onChange(readRoute());
  }

  pushUrl(url) {
    this.savePosition();
    const isCurrent = new URL(url, location.href).href === location.href;
    history[isCurrent ? "replaceState" : "pushState"](null, "", url);
    this.openCurrentEntry();
  }

  pushRoute(route) {
    this.pushUrl(formatRoute(route));
  }

  /** Changes the route without a history entry, and keeps the scroll position and focus. */
  replaceRoute(route) {
    history.replaceState(history.state, "", formatRoute(route));
    this.isPositionPending = false;
    this.onChange(readRoute());
  }

  savePosition() {
    if (!this.isPositionPending) history.replaceState({ scrollY, focusKey: getFocusKey(document.activeElement) }, "");
  }
}
