// What the chat and the dashboard share: elements, numbers, and requests that carry the API key.

export const $ = (selector, within = document) => within.querySelector(selector);

/** Strings among the children become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const count = (n) => Math.round(n).toLocaleString("en");
export const percent = (share) => `${+(100 * share).toFixed(1)}%`;
export const speed = (n) => `${n < 100 ? +n.toFixed(1) : count(n)} tok/s`;

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${+(n / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Throws an Error with the server's message and `status`. A 401 also asks for the key. */
export async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && key === sessionStorage.getItem("key")) {
    $("#key label").textContent = key ? "The server refused that API key." : "This server needs its API key.";
    $("#key").hidden = false;
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

$("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key-text").value.trim());
  $("#key").reset();
  $("#key").hidden = true;
});
