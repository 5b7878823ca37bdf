// Requests to the query API, with the bearer token if one is stored.
"use strict";

const REQUEST_TIMEOUT_MS = 8000;

class ApiError extends Error {
  constructor({ error, message }) {
    super(message);
    this.code = error;
  }
}

const getToken = () => sessionStorage.getItem("token");
const storeToken = (token) => sessionStorage.setItem("token", token.trim().replace(/[^!-~]/g, "?"));

let abortController = new AbortController();

/** Aborts all pending requests. The disconnect lets the service skip a queued search. */
function abortRequests() {
  abortController.abort();
  abortController = new AbortController();
}

/** Returns the response body, or throws ApiError. The browser's cache handles ETag revalidation. */
async function fetchJson(route, parameters) {
  const timer = setTimeout(abortRequests, REQUEST_TIMEOUT_MS);
  try {
    const response = await fetch(`api/v1/${route}?${new URLSearchParams(parameters)}`, {
      headers: getToken() ? { Authorization: `Bearer ${getToken()}` } : {},
      signal: abortController.signal,
    });
    const body = await response.json();
    if (!response.ok) throw new ApiError(body);
    return body;
  } finally {
    clearTimeout(timer);
  }
}

/** As `fetchJson`, but returns null if an item in `parameters` is unknown or hidden. */
async function fetchItemJson(route, parameters) {
  try {
    return await fetchJson(route, parameters);
  } catch (error) {
    if (error.code === "unknown_item") return null;
    throw error;
  }
}
