// The dialog for a chat's options. Each field but `system` has the name of a field of the request.

import { $ } from "./common.js";
import { request } from "./server.js";

const SHOWN_DIGITS = 4; // A model's file holds its defaults as 32-bit numbers, such as 0.949999988.

const dialog = $("#options");
const form = $("form", dialog);
const fields = [...form.elements].filter((field) => field.name);

async function showDefaults() {
  const props = await (await request("props")).json();
  const defaults = props.default_generation_settings.params;
  for (const field of fields) {
    const value = defaults[field.name];
    if (!Number.isFinite(value)) continue;
    field.placeholder = Number.isInteger(value) ? value : Number(value.toPrecision(SHOWN_DIGITS));
  }
}

function enteredOptions() {
  const options = {};
  for (const field of fields) {
    if (field.value.trim()) options[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
  }
  return options;
}

/** Opens the dialog with `options`, and calls `onSave` with the new ones unless the user cancels. */
export function editOptions(options, onSave) {
  for (const field of fields) field.value = options[field.name] ?? "";
  form.onsubmit = () => onSave(enteredOptions());
  dialog.showModal();
  showDefaults().catch(() => {}); // They are only hints, and the status says why the server does not answer.
}

$("#cancel-options").addEventListener("click", () => dialog.close());
