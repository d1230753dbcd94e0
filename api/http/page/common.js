// What the chat and the dashboard share: making elements, formatting numbers, and requests that carry the API key.

const KEY_ITEM = "key"; // The API key is kept in the tab's session storage, under this name.
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const UNAUTHORIZED = 401;

/** Returns the first element that matches a selector. */
export function $(selector, within = document) {
  return within.querySelector(selector);
}

/** Makes an HTML element. Strings among the children become text, never markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** Formats a whole number, as in "12,345". */
export function count(number) {
  return Math.round(number).toLocaleString("en");
}

function withOneDecimalAtMost(number) {
  return Number(number.toFixed(1));
}

/** Formats a share of 1, as in "12.5%". */
export function percent(share) {
  return `${withOneDecimalAtMost(100 * share)}%`;
}

/** Formats a speed, as in "12.5 tok/s" or "1,250 tok/s". */
export function speed(tokensPerSecond) {
  const number = tokensPerSecond < 100 ? withOneDecimalAtMost(tokensPerSecond) : count(tokensPerSecond);
  return `${number} tok/s`;
}

/** Formats a size with three significant digits, as in "1.25 GiB". */
export function bytes(size) {
  const fittingPower = Math.floor(Math.log2(Math.max(size, 1)) / Math.log2(1024));
  const power = Math.min(fittingPower, BYTE_UNITS.length - 1);
  const number = Number((size / 1024 ** power).toPrecision(3));
  return `${number} ${BYTE_UNITS[power]}`;
}

/** Returns tokens a second. It is not a finite number if no time has passed. */
export function perSecond(tokens, milliseconds) {
  return (1000 * tokens) / milliseconds;
}

function askForKey(reason) {
  $("#key label").textContent = reason;
  $("#key").hidden = false;
}

function storeKey(event) {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, $("#key-text").value.trim());
  $("#key").reset();
  $("#key").hidden = true;
}

/**
 * Calls `fetch` with the API key, and returns a successful response.
 *
 * Otherwise it throws an Error with the server's message and its `status`. A 401 also asks the user for the key.
 */
export async function request(path, options = {}) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = { ...options.headers };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;

  // A refusal says nothing about a key that was entered while the request was under way.
  const isKeyUnchanged = key === sessionStorage.getItem(KEY_ITEM);
  if (response.status === UNAUTHORIZED && isKeyUnchanged) {
    askForKey(key ? "The server refused that API key." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  error.status = response.status;
  throw error;
}

$("#key").addEventListener("submit", storeKey);
