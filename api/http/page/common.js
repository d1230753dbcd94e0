// What all parts of the page share: making elements, and formatting numbers.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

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

/** Makes a button without a background. */
export function quietButton(label, onClick) {
  const button = element("button", "quiet", label);
  button.type = "button";
  button.addEventListener("click", onClick);
  return button;
}

/** Sets an element's text if it differs. A screen reader announces every write, even one that changes nothing. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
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

/** Formats a time, as in "250 ms" or "2.5 s". */
export function duration(milliseconds) {
  return milliseconds < 1000 ? `${count(milliseconds)} ms` : `${withOneDecimalAtMost(milliseconds / 1000)} s`;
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
