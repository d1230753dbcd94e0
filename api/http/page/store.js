// Keeps the chats and the drafts in the browser's IndexedDB. docs/chat.md describes the format of a chat.
//
// A change that an older page would misread needs a new FORMAT_VERSION, and a step that upgrades the older chats.

import * as database from "./vendor/idb-keyval/index.js";

export const FORMAT_VERSION = 1;

const ID_WORDS = 3;
const LAST_OPTIONS_KEY = "options";

const chats = database.createStore("strata-chats", "chats");
const unsent = database.createStore("strata-drafts", "drafts");
const otherTabs = new BroadcastChannel("strata-chats");

/** `crypto.randomUUID` is missing where the page is served over plain HTTP in a LAN. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(ID_WORDS)), (word) => word.toString(36)).join("");
}

export function newChat(options) {
  return { version: FORMAT_VERSION, id: newId(), title: "", updated: Date.now(), options, messages: [] };
}

function isText(value) {
  return typeof value === "string";
}

function isAttachment(attachment) {
  const isPicture = isText(attachment?.url) && attachment.url.startsWith("data:image/");
  return isText(attachment?.name) && (attachment.url === undefined ? isText(attachment.text) : isPicture);
}

/** Questions and replies take turns, beginning with a question. */
function isMessage(message, index) {
  if (!isText(message?.content)) return false;
  if (index % 2 === 1) return message.role === "assistant" && isText(message.reasoning);
  return message.role === "user" && Array.isArray(message.attachments) && message.attachments.every(isAttachment);
}

/** Returns a chat that was stored or exported, or throws an Error that says why this page cannot open it. */
export function checkedChat(chat) {
  if (chat?.version > FORMAT_VERSION) throw new Error("A newer Strata saved this chat. Update Strata to open it.");
  const hasHead = chat?.version === FORMAT_VERSION && isText(chat.title) && Number.isFinite(chat.updated);
  const hasOptions = Boolean(chat?.options) && isText(chat.options.system ?? "");
  const hasTurns = Array.isArray(chat?.messages) && chat.messages.length % 2 === 0 && chat.messages.every(isMessage);
  if (!hasHead || !hasOptions || !hasTurns) throw new Error("This is not a chat that Strata has exported.");
  return chat;
}

/** Returns a chat as it is stored, or undefined. */
export function loadChat(id) {
  return database.get(id, chats);
}

/** Returns the id, the title and the time of each chat, with the latest first. */
export async function listChats() {
  const stored = await database.values(chats);
  return stored.map(({ id, title, updated }) => ({ id, title, updated })).sort((a, b) => b.updated - a.updated);
}

export async function saveChat(chat) {
  try {
    await database.set(chat.id, chat, chats);
  } catch (error) {
    const cure = error?.name === "QuotaExceededError" ? "Delete some chats." : "Allow this site to store data.";
    throw new Error(`The browser could not store this chat. ${cure}`);
  }
  otherTabs.postMessage(chat.id);
}

export async function deleteChat(id) {
  await database.del(id, chats);
  await database.delMany([`text ${id}`, `attachments ${id}`], unsent);
  otherTabs.postMessage(id);
}

/** Has `watcher` called with the id of each chat that another tab saves or deletes. */
export function watchOtherTabs(watcher) {
  otherTabs.addEventListener("message", (event) => watcher(event.data));
}

/** Returns what is in a chat's message box. The chat that has not begun has the id "". */
export async function loadDraft(id) {
  const [text = "", attachments = []] = await database.getMany([`text ${id}`, `attachments ${id}`], unsent);
  return { text, attachments };
}

/** Saves the "text" or the "attachments" of a draft. They are apart, so that a keystroke does not write pictures. */
export function saveDraft(id, part, value) {
  const key = `${part} ${id}`;
  return value.length > 0 ? database.set(key, value, unsent) : database.del(key, unsent);
}

export async function loadLastOptions() {
  return (await database.get(LAST_OPTIONS_KEY, unsent)) ?? {};
}

export function saveLastOptions(options) {
  return database.set(LAST_OPTIONS_KEY, options, unsent);
}
