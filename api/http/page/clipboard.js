// Buttons that copy a text.

import { element, quietButton } from "./common.js";

const CONFIRMATION_MS = 1500;

/** Browsers give a page `navigator.clipboard` only on localhost and over HTTPS, so not at an address in a LAN. */
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = element("textarea", "", text);
  field.readOnly = true;
  field.style.position = "fixed";
  document.body.prepend(field);
  field.select();
  const hasCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!hasCopied) throw new Error("The browser refused to copy.");
}

/** Returns a button that copies what `getText` returns at the time of the click. */
export function copyButton(getText) {
  const button = quietButton("Copy", async () => {
    try {
      if (navigator.clipboard) {
        await navigator.clipboard.writeText(getText());
      } else {
        copyBySelecting(getText());
      }
      button.textContent = "Copied";
    } catch {
      button.textContent = "Not copied";
    }
    setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
  });
  return button;
}
