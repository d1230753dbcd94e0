// Asks for /stats once a second while the tab is visible, shows the status, and tells the rest of the page.

import { $, setText, sleep } from "./common.js";
import { SERVICE_UNAVAILABLE, UNAUTHORIZED, request } from "./server.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 3000; // A running server answers in milliseconds.
const GIVE_UP_MS = 15_000; // The connection itself may be dead, so a new one is tried.
const STATUS_OF_STATE = { loading: "Loading the model", unloading: "Unloading", unloaded: "Unloaded" };

export const NOT_RESPONDING = "Not responding";

const watchers = new Set();

/**
 * Has `watcher` called with each `{ status, sample }`, and returns the function that ends that.
 *
 * The sample is a body of /stats, with the time in ms at which it came as `at`. It is null if there is none.
 */
export function watchServer(watcher) {
  watchers.add(watcher);
  return () => watchers.delete(watcher);
}

function report(status, sample = null) {
  setText($("#status"), status);
  document.body.classList.toggle("live", status === "Ready" || status === "Busy");
  for (const watcher of watchers) watcher({ status, sample });
}

function describeSample({ state, slots }) {
  return STATUS_OF_STATE[state] ?? (slots.some((slot) => slot.is_processing) ? "Busy" : "Ready");
}

function describeFailure({ name, status }) {
  if (name === "TimeoutError") return NOT_RESPONDING;
  if (!status) return "Offline";
  if (status === UNAUTHORIZED) return "Needs a key";
  if (status === SERVICE_UNAVAILABLE) return STATUS_OF_STATE.loading;
  return `Error ${status}`;
}

async function poll() {
  const impatience = setTimeout(() => report(NOT_RESPONDING), PATIENCE_MS);
  let stats;
  try {
    const response = await request("stats", { signal: AbortSignal.timeout(GIVE_UP_MS) });
    stats = await response.json();
  } catch (error) {
    report(describeFailure(error));
    return;
  } finally {
    clearTimeout(impatience);
  }
  report(describeSample(stats), { ...stats, at: performance.now() });
}

function visibilityChange() {
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

export async function pollForever() {
  while (true) {
    while (document.hidden) {
      report("Connecting");
      await visibilityChange();
    }
    await poll().catch(reportError);
    await sleep(PERIOD_MS);
  }
}
