// Requests to the server, with its API key, and the form that asks for the key.

import { $, setText } from "./common.js";

const KEY_ITEM = "key"; // The API key is kept in the tab's session storage, under this name.
const UNREACHABLE = "The server cannot be reached. Check that it is running.";

export const UNAUTHORIZED = 401;
export const SERVICE_UNAVAILABLE = 503;

const keyForm = $("#key");
const keyInput = $("#key-text");

/** A request that failed, with a message for the user. Without an HTTP `status`, the connection was what failed. */
export class ServerError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** Tells whether the cause has gone as soon as the server answers again. */
  get isOutage() {
    return [undefined, UNAUTHORIZED, SERVICE_UNAVAILABLE].includes(this.status);
  }
}

async function fetchWithKey(path, key, options = {}) {
  const headers = { ...options.headers };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await fetch(path, { ...options, headers });
  } catch (error) {
    throw options.signal?.aborted ? error : new ServerError(UNREACHABLE);
  }
}

function askForKey() {
  if (!keyForm.hidden) return;
  setText($("label", keyForm), "This server needs its API key.");
  keyInput.ariaInvalid = "false";
  keyForm.hidden = false;
  keyInput.focus();
}

/** Keeps the key only once the server has taken it. Until then the form stays, and says why. */
async function tryKey(event) {
  event.preventDefault();
  const key = keyInput.value.trim();
  try {
    const response = await fetchWithKey("props", key);
    if (response.status === UNAUTHORIZED) throw new ServerError("The server refused that API key.");
  } catch (error) {
    setText($("label", keyForm), error.message);
    keyInput.ariaInvalid = "true";
    keyInput.select();
    keyInput.focus();
    return;
  }
  sessionStorage.setItem(KEY_ITEM, key);
  keyForm.reset();
  keyForm.hidden = true;
  $("#message").focus();
}

/** Calls `fetch` with the API key. It returns a successful response, or throws a ServerError or its signal's reason. */
export async function request(path, options) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const response = await fetchWithKey(path, key, options);
  const { status } = response;
  if (response.ok) {
    keyForm.hidden = true; // The server may have been started again without a key.
    return response;
  }
  if (status === UNAUTHORIZED) {
    // A refusal says nothing about a key that was entered while the request was under way.
    if (key === sessionStorage.getItem(KEY_ITEM)) askForKey();
    throw new ServerError("This server needs its API key. Enter it above.", { status });
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with the error ${status}.`;
  throw new ServerError(message, { status, code: body?.error?.code });
}

keyForm.addEventListener("submit", tryKey);
