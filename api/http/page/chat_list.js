// The dialog that lists the stored chats, to open, rename, export, import and delete them.

import { $, element, quietButton } from "./common.js";
import { checkedChat, deleteChat, listChats, loadChat, newId, saveChat } from "./store.js";

const DOWNLOAD_START_MS = 60_000; // The browser needs the file's URL until the download has begun.
const NOT_IN_FILE_NAMES = /[\\/:*?"<>|\p{Cc}]+/gu;

const dialog = $("#chats");
const list = $("ul", dialog);
const problem = $(".problem", dialog);
const picker = $("#import-file");

async function exportChat(id) {
  const chat = await loadChat(id);
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(chat, null, 2)], { type: "application/json" }));
  link.download = `${chat.title.replace(NOT_IN_FILE_NAMES, " ").trim() || "chat"}.json`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_START_MS);
}

/** The chat gets a new id, so that it cannot replace a later state of itself. */
async function importChat(file) {
  const parsed = await new Response(file).json().catch(() => null);
  await saveChat({ ...checkedChat(parsed), id: newId() });
}

/** It owns the dialog. The open chat belongs to its caller, which is told before and after that chat is changed. */
export class ChatList {
  #owner;

  /** `owner` has the functions `openId()`, `release(id)`, which ends its writing to a chat, and `reload(id)`. */
  constructor(owner) {
    this.#owner = owner;
    $("#show-chats").addEventListener("click", async () => {
      await this.#attempt(() => this.#fill());
      dialog.showModal();
      $("a", list)?.focus();
    });
    $("#import").addEventListener("click", () => picker.click());
    picker.addEventListener("change", async () => {
      await this.#attempt(() => importChat(picker.files[0]).then(() => this.#fill()));
      picker.value = "";
    });
  }

  async #attempt(work) {
    problem.hidden = true;
    try {
      await work();
    } catch (error) {
      problem.textContent = error.message;
      problem.hidden = false;
    }
  }

  async #fill() {
    const rows = (await listChats()).map((entry) => {
      const row = element("li", "");
      this.#showEntry(row, entry);
      return row;
    });
    list.replaceChildren(...rows);
  }

  /** Fills a chat's row, and returns its link. */
  #showEntry(row, entry) {
    const time = new Date(entry.updated).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
    const link = element("a", "", entry.title, element("span", "note", time));
    link.href = `#${entry.id}`;
    if (entry.id === this.#owner.openId()) link.ariaCurrent = "true";
    link.addEventListener("click", () => dialog.close());
    row.replaceChildren(
      link,
      quietButton("Rename", () => this.#askForTitle(row, entry)),
      quietButton("Export", () => this.#attempt(() => exportChat(entry.id))),
      quietButton("Delete", () => this.#askToDelete(row, entry)),
    );
    return link;
  }

  /** Turns a row into a form of `content`, a button that calls `onConfirm`, and one that cancels, which it returns. */
  #ask(row, entry, { content, label, onConfirm }) {
    const cancel = quietButton("Cancel", () => this.#showEntry(row, entry).focus());
    const form = element("form", "", content, element("button", "", label), cancel);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#attempt(async () => {
        await this.#owner.release(entry.id);
        await onConfirm();
        await this.#owner.reload(entry.id);
      });
    });
    row.replaceChildren(form);
    return cancel;
  }

  #askForTitle(row, entry) {
    const input = element("input", "");
    input.ariaLabel = "Title";
    input.value = entry.title;
    const onConfirm = async () => {
      const title = input.value.trim() || entry.title;
      await saveChat({ ...(await loadChat(entry.id)), title });
      this.#showEntry(row, { ...entry, title }).focus();
    };
    this.#ask(row, entry, { content: input, label: "Rename", onConfirm });
    input.select();
    input.focus();
  }

  #askToDelete(row, entry) {
    const onConfirm = async () => {
      await deleteChat(entry.id);
      row.remove();
      ($("a", list) ?? $("#import")).focus();
    };
    const content = element("span", "", `Delete “${entry.title}” for good?`);
    this.#ask(row, entry, { content, label: "Delete", onConfirm }).focus();
  }
}
