// The message box, with its attachments and the button that sends or stops.

import { attachmentItem, readAttachment } from "./attachments.js";
import { $ } from "./common.js";
import { clearProblem, showProblem } from "./problem.js";
import { loadDraft, saveDraft } from "./store.js";

const DOUBLE_TAP_MS = 400; // Not every phone counts the taps of a double tap in `event.detail`.
const INPUT_METHOD_KEY_CODE = 229; // Safari ends a composition before its Enter, which then has only this sign.

const input = $("#message");
const button = $("#send");
const picker = $("#files");
const touchOnly = matchMedia("(hover: none) and (pointer: coarse)");

/** Makes a text area as high as its text, up to the style sheet's limit. */
export function fitToText(area) {
  area.style.height = "auto";
  const bordersPx = area.offsetHeight - area.clientHeight;
  area.style.height = `${area.scrollHeight + bordersPx}px`;
}

/** Has Enter call `submit`. A phone's keyboard has no Shift+Enter, so there Enter alone starts a new line. */
export function submitOnEnter(area, submit) {
  area.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === INPUT_METHOD_KEY_CODE;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (touchOnly.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    submit();
  });
}

/** It owns the draft of the open chat, and stores every change of it. One button both sends and stops. */
export class Composer {
  #chatId = "";
  #attachments = [];
  #filesBeingRead = Promise.resolve();
  #isReplying = false;
  #lastClickAt = -Infinity;
  #onSend;
  #onStop;

  /** `onSend` gets the user's message, which has then left the box. */
  constructor({ onSend, onStop }) {
    this.#onSend = onSend;
    this.#onStop = onStop;
    submitOnEnter(input, () => this.#send());
    input.addEventListener("input", () => {
      clearProblem();
      this.#setText(input.value);
    });
    button.addEventListener("click", (event) => this.#click(event));
    $("#attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach([...picker.files]);
      picker.value = "";
    });
    input.addEventListener("paste", (event) => {
      // Office programs put a picture of a copied text beside the text.
      if (!event.clipboardData.types.includes("text/plain")) this.#takeFiles(event, event.clipboardData);
    });
    document.addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    addEventListener("resize", () => fitToText(input));
  }

  focus() {
    if ($("#key").hidden) input.focus();
  }

  /** Shows the stored draft of a chat, before whatever is typed while it loads. */
  async open(chatId) {
    if (chatId !== this.#chatId) input.value = "";
    this.#chatId = chatId;
    this.#attachments = [];
    const { text, attachments } = await loadDraft(chatId).catch(() => ({ text: "", attachments: [] }));
    if (chatId !== this.#chatId) return;
    this.#setText(text === input.value ? text : text + input.value);
    this.#setAttachments(attachments);
  }

  /** Makes the draft that of another chat, as when a new chat gets its id. */
  moveTo(chatId) {
    if (chatId === this.#chatId) return;
    const text = input.value;
    const attachments = this.#attachments;
    this.#clear();
    this.#chatId = chatId;
    this.#setText(text);
    this.#setAttachments(attachments);
  }

  /** Puts a message back into the box, before anything that has been typed since. */
  restore({ content, attachments }) {
    this.#setText([content, input.value].filter(Boolean).join("\n"));
    this.#setAttachments([...attachments, ...this.#attachments]);
  }

  setReplying(isReplying) {
    this.#isReplying = isReplying;
    button.textContent = isReplying ? "Stop" : "Send";
  }

  /** The second click of a double click would undo the first. */
  #click(event) {
    const isByPointer = event.detail > 0;
    const isRepeated = event.detail > 1 || (isByPointer && event.timeStamp - this.#lastClickAt < DOUBLE_TAP_MS);
    this.#lastClickAt = event.timeStamp;
    input.focus();
    if (isRepeated) return;
    if (this.#isReplying) {
      this.#onStop();
    } else {
      this.#send();
    }
  }

  async #send() {
    await this.#filesBeingRead;
    if (this.#isReplying || (!input.value.trim() && this.#attachments.length === 0)) return;
    const question = { role: "user", content: input.value, attachments: this.#attachments };
    this.#clear();
    this.#onSend(question);
  }

  #takeFiles(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  #attach(files) {
    clearProblem();
    input.focus();
    for (const file of files) {
      this.#filesBeingRead = this.#filesBeingRead
        .then(() => readAttachment(file))
        .then((attachment) => this.#setAttachments([...this.#attachments, attachment]), showProblem);
    }
  }

  #detach(attachment) {
    clearProblem();
    this.#setAttachments(this.#attachments.filter((other) => other !== attachment));
    input.focus();
  }

  #clear() {
    this.#setText("");
    this.#setAttachments([]);
  }

  #setText(text) {
    if (input.value !== text) input.value = text;
    fitToText(input);
    this.#store("text", text);
  }

  #setAttachments(attachments) {
    this.#attachments = attachments;
    $("#attached").replaceChildren(...attachments.map((one) => attachmentItem(one, () => this.#detach(one))));
    this.#store("attachments", attachments);
  }

  /** If the browser stores nothing, the user hears of it when the chat is saved, and not at each keystroke. */
  #store(part, value) {
    saveDraft(this.#chatId, part, value).catch(() => {});
  }
}
