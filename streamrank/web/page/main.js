// Polls the service, updates every panel, and shows whether the displayed data is current.
"use strict";

const POLL_INTERVAL_MS = 1000;
const HIDDEN_POLL_INTERVAL_MS = 4000;
const DEBOUNCE_MS = 150;
const TOP_ROW_COUNT = 100; // always fetched, to detect rank changes

class LeaderboardPage {
  constructor() {
    this.refreshId = 0;
    this.lastResponseTime = null;
    this.displayed = null; // the route, summary and fetch time of the displayed data
    this.firstBoard = null; // used if the URL specifies no board
    this.route = null;
    this.rankingRoute = {}; // the last route without an item, to which the item view links
    this.navigation = null; // how the route was reached; see `updateViewport`
    this.router = new Router((route) => this.openRoute(route));
    this.viewport = new ViewportKeeper([getElement("ranking"), getElement("item"), document.querySelector("aside")]);
    this.charts = new ChartPanel();
    this.itemView = new ItemView();
    this.boardPicker = new BoardPicker(
      (board) => this.router.pushRoute({ board }),
      () => this.scheduleRefresh(DEBOUNCE_MS),
    );
    this.matchup = new MatchupPanel(() => {
      this.ranking.highlightItems(this.matchup.items);
      this.scheduleRefresh(this.matchup.isEditing ? DEBOUNCE_MS : 0);
    });
    this.ranking = new RankingTable((item) => this.matchup.selectItem(item));
    this.pager = new Pager(
      (page) => this.router.pushRoute({ board: this.board, q: this.route.q, page: page > 1 && page }),
      (rank) => this.router.pushRoute({ board: this.board, rank }),
    );
    this.addListeners();
    this.router.openCurrentEntry();
  }

  get board() {
    return this.route.board ?? this.firstBoard ?? "default";
  }

  addListeners() {
    document.addEventListener("visibilitychange", () => this.scheduleRefresh());
    getElement("search").addEventListener("input", (event) => {
      this.router.replaceRoute({ board: this.route.board ?? this.firstBoard, q: event.target.value });
    });
    getElement("sign-in").addEventListener("submit", (event) => {
      event.preventDefault();
      storeToken(getElement("token").value);
      event.target.reset();
      this.scheduleRefresh();
    });
  }

  openRoute(route) {
    const [previousRoute, previousBoard] = [this.route, this.route && this.board];
    this.route = route;
    const isNewBoard = this.board !== previousBoard;
    const isNewView = isNewBoard || route.item !== previousRoute.item;
    this.navigation = { isNewView, isNewBoard, isRendered: false };
    if (isNewBoard) {
      this.rankingRoute = {};
      this.matchup.reset();
      this.boardPicker.render(this.board);
      this.clearBoard("Loading…");
    } else if (isNewView) {
      this.clearView("Loading…");
    }
    if (!route.item) this.rankingRoute = route;
    else if (isNewView) this.matchup.setFirstItem(route.item);
    if (getElement("search").value !== (route.q ?? "")) getElement("search").value = route.q ?? "";
    getElement("ranking").hidden = getElement("charts").hidden = Boolean(route.item);
    getElement("item").hidden = getElement("ranking-link").hidden = !route.item;
    this.renderTitle();
    if (isNewView) this.viewport.releaseHeights();
    this.scheduleRefresh(this.router.isPositionPending ? 0 : DEBOUNCE_MS);
  }

  /** After a route's first render, sets its scroll position and focus. After any other render, keeps them. */
  updateViewport() {
    const { isNewView, isNewBoard, isRendered } = this.navigation;
    if (!isRendered && this.displayed?.route === this.route) {
      this.navigation.isRendered = true;
      this.viewport.releaseHeights();
      if (this.router.isPositionPending) this.setInitialPosition(isNewView, isNewBoard);
      this.router.isPositionPending = false;
    }
    this.viewport.holdHeights();
    this.viewport.restoreFocus();
  }

  setInitialPosition(isNewView, isNewBoard) {
    const targetLink = this.ranking.markRank(this.route.rank);
    if (history.state) {
      scrollTo(0, history.state.scrollY);
      findControl(history.state.focusKey)?.focus({ preventScroll: true });
    } else if (targetLink) {
      targetLink.scrollIntoView({ block: "center" });
      targetLink.focus({ preventScroll: true });
    } else if (isNewView) {
      scrollTo(0, 0);
      if (!isNewBoard) getElement("title").focus({ preventScroll: true });
    } else if (getElement("ranking").getBoundingClientRect().top < 0 && this.route.rank === null) {
      getElement("ranking").scrollIntoView();
    }
  }

  /** Schedules a refresh in `delay` ms. Aborts the current one, whose inputs may be outdated. */
  scheduleRefresh(delay = 0) {
    const refreshId = ++this.refreshId;
    clearTimeout(this.timer);
    abortRequests();
    this.timer = setTimeout(async () => {
      const start = performance.now();
      const awaitCurrent = async (request) => {
        const response = await request;
        if (refreshId !== this.refreshId) throw new Error("the refresh was superseded");
        return response;
      };
      try {
        await this.refreshPanels(awaitCurrent);
      } catch (error) {
        if (refreshId === this.refreshId) this.handleError(error);
      }
      if (refreshId !== this.refreshId || document.body.dataset.state === "unauthorized") return;
      this.updateViewport();
      // Back off after a slow response, such as a search of a large board.
      const backoff = Math.min(2 * (performance.now() - start), 4 * POLL_INTERVAL_MS);
      this.scheduleRefresh(document.hidden ? HIDDEN_POLL_INTERVAL_MS : Math.max(backoff, POLL_INTERVAL_MS));
    }, delay);
  }

  async refreshPanels(awaitCurrent) {
    const status = await awaitCurrent(fetchJson("status", { since: this.charts.lastReadingTime }));
    this.charts.render(status);
    let staleNotice = "";
    try {
      if (status.state !== "leader") throw new ApiError({ error: status.state });
      if (!document.hidden || !this.lastResponseTime) {
        await this.boardPicker.refreshNames(awaitCurrent, status.boards);
        this.firstBoard ??= this.boardPicker.names[0] ?? null;
        this.boardPicker.render(this.board);
        await this.refreshBoard(awaitCurrent, status.time);
      }
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (["starting", "standby", "stopping"].includes(error.code)) {
        status.state = error.code; // the error is more recent than the status response
        status.stopping ||= error.code === "stopping";
      }
      if (error.code === "unknown_board") {
        this.clearBoard(describeMissingBoard(status, this.board));
      } else if (error.code === "invalid_request" || error.code === "too_large") {
        this.clearBoard(`Request rejected: ${error.message}.`);
      } else if (error.code === "standby") {
        this.clearBoard("Nothing is published here.");
      } else if (error.code === "busy" || status.state !== "leader") {
        staleNotice = this.freezeBoard();
      } else {
        throw error;
      }
    }
    this.lastResponseTime = new Date();
    const [state, label, notice = ""] = describeStatus(status, this.charts.readings);
    this.renderState(state, label, `${notice}${staleNotice}`.trim());
  }

  async refreshBoard(awaitCurrent, now) {
    const { board, route } = this;
    const top = await awaitCurrent(fetchJson("top", { board, limit: TOP_ROW_COUNT }));
    const result = await awaitCurrent(route.item ? fetchItem(board, route.item) : fetchPage(board, route, top));
    const topItems = top.items.slice(0, 2).map((row) => row.item);
    this.matchup.setDefaultPair(result?.row ? [route.item, ...topItems] : topItems);
    this.matchup.render();
    this.matchup.setResponse(await this.matchup.fetchResponse(awaitCurrent, board, top));
    const moves = this.movers.recordRanks(board, top.items, now);
    if (!route.item) this.renderRanking(result, top, moves);
    else if (result) this.itemView.render(result, top);
    else this.itemView.clear(`The current ranking has no item “${route.item}”.`);
    const age = now - Date.parse(top.time) / 1000;
    this.renderSummary(top, age < 3 ? "just now" : `${formatDuration(age)} ago`);
    this.displayed = { route, top, fetchTime: new Date() };
    document.body.classList.remove("outdated");
  }

  renderRanking(result, top, moves) {
    this.ranking.render(this.board, result.rows, top.items[0]?.component, moves);
    this.ranking.highlightItems(this.matchup.items);
    this.ranking.markRank(this.route.rank);
    this.pager.render(result);
    setText(getElement("legend"), describePage(result, top, this.route.rank));
    setText(getElement("no-rows"), result.q ? `No item contains “${result.q}”.` : "No items yet.");
    getElement("no-rows").hidden = result.rows.length > 0;
  }

  /** Shows `message` instead of the table and the item. */
  clearView(message) {
    this.ranking.render(this.board, [], 0, new Map());
    this.pager.render(null);
    this.itemView.clear(message);
    setText(getElement("legend"), "");
    setText(getElement("no-rows"), message);
    getElement("no-rows").hidden = false;
  }

  /** Removes everything that describes a board, and shows `message` instead. */
  clearBoard(message) {
    this.displayed = null;
    this.clearView(message);
    this.movers = new MoversPanel();
    this.movers.render(this.board, []);
    this.matchup.setDefaultPair([]);
    this.matchup.setResponse(null);
    renderModelCards(null);
    for (const id of ["summary", "movers-window"]) setText(getElement(id), "");
    document.body.classList.remove("outdated");
    this.renderTitle();
  }

  /** Keeps only the results that match the current inputs, after a failed refresh. Returns a notice with their time. */
  freezeBoard() {
    this.boardPicker.invalidateNames();
    if (!this.displayed) {
      this.clearBoard("No ranking is available now.");
      return "";
    }
    const { route, top, fetchTime } = this.displayed;
    if (route !== this.route) this.clearView("No results are available now.");
    this.renderSummary(top, new Date(top.time).toLocaleString());
    setText(getElement("movers-window"), "");
    document.body.classList.add("outdated");
    return ` Showing data from ${fetchTime.toLocaleTimeString()}.`;
  }

  renderTitle() {
    const boardTitle = this.board === "default" ? "Leaderboard" : this.board;
    setText(getElement("title"), this.route.item ?? boardTitle);
    setText(getElement("ranking-link"), `‹ ${boardTitle}`);
    getElement("ranking-link").href = formatRoute({ ...this.rankingRoute, board: this.board });
    document.title = [this.route.item, boardTitle, "streamrank"].filter(Boolean).join(" · ");
  }

  renderSummary(top, updateTime) {
    this.renderTitle();
    const counts = `${formatCount(top.item_count, "item")} · ${formatCount(top.events, "event")}`;
    setText(getElement("summary"), this.route.item ? `Board updated ${updateTime}` : `${counts} · updated ${updateTime}`);
    renderModelCards(top);
  }

  handleError(error) {
    if (error.code === "unauthorized") {
      setText(getElement("sign-in-error"), getToken() ? "That token was rejected." : "");
      this.renderState("unauthorized", "Locked");
      getElement("token").focus();
      return;
    }
    const staleNotice = this.freezeBoard();
    this.charts.freeze();
    const cause = error instanceof ApiError ? `Request rejected: ${error.message}.` : "The service is not responding.";
    this.renderState("disconnected", "Disconnected", `${cause}${staleNotice} Retrying.`);
  }

  renderState(state, label, notice = "") {
    document.body.dataset.state = state;
    setText(getElement("state"), label);
    setText(getElement("notice"), notice);
    getElement("notice").hidden = !notice;
    getElement("sign-in").hidden = state !== "unauthorized";
    document.querySelector("main").hidden = state === "unauthorized" || !this.lastResponseTime;
  }
}

new LeaderboardPage();
