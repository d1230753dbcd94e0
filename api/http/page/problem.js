// The red line above the message box.

import { $ } from "./common.js";
import { watchServer } from "./status.js";

const line = $("#problem");
let endsWithOutage = false;

/** Shows an error's message until the user goes on, or if an outage caused it, until the server is back. */
export function showProblem(error) {
  line.textContent = error.message;
  line.hidden = false;
  endsWithOutage = Boolean(error.isOutage);
}

export function clearProblem() {
  line.hidden = true;
}

watchServer(({ sample }) => {
  if (sample && endsWithOutage) clearProblem();
});
