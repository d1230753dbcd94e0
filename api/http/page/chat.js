// The open chat: it owns the chat's messages and their views, and the request for the reply that is under way.
//
// The address names the chat after its "#", so a reload, Back and a second tab all find it. A chat is stored, and gets
// its address, with its first message.

import { ChatList } from "./chat_list.js";
import { $, count, setText } from "./common.js";
import { Composer } from "./composer.js";
import { QuestionView, ReplyView } from "./messages.js";
import { editOptions } from "./options.js";
import { clearProblem, showProblem } from "./problem.js";
import { ReplyRequest, emptyReply } from "./reply.js";
import { watchServer } from "./status.js";
import * as store from "./store.js";

const TITLE_LENGTH = 60;
const SAVE_PERIOD_MS = 1000; // A page that closes during a reply loses no more of it than this.

const turns = $("#turns");
const views = new WeakMap(); // by message
const composer = new Composer({ onSend: send, onStop: stopReply });

let chat = store.newChat({});
let running = null; // While a reply streams, this has its `request`, and the promise `ended`.
let serverReport = { status: "", sample: null };
let contextSize = null; // in tokens, once the server has told it
let opening = Promise.resolve(); // Chats open one after another, and a message waits for its chat.

function isStored() {
  return chat.messages.length > 0;
}

function addressId() {
  return location.hash.slice(1);
}

function setAddress(id) {
  history.replaceState(null, "", id ? `#${id}` : location.pathname + location.search);
}

function titleOf({ content, attachments }) {
  const characters = Array.from((content.trim() || attachments[0].name).replace(/\s+/g, " "));
  return characters.slice(0, TITLE_LENGTH).join("") + (characters.length > TITLE_LENGTH ? "…" : "");
}

function save() {
  return store.saveChat(chat).catch(showProblem);
}

function viewOf(message) {
  if (!views.has(message)) {
    const onEdit = (edited) => edit(message, edited);
    views.set(message, message.role === "user" ? new QuestionView(message, onEdit) : new ReplyView(message));
  }
  return views.get(message);
}

function showContext() {
  $("#context").hidden = contextSize === null;
  if (contextSize === null) return;
  const used = chat.messages.findLast((message) => message.context)?.context.used ?? 0;
  setText($("#context span"), `${count(used)} of ${count(contextSize)} tokens`);
  $("#context meter").value = used / contextSize || 0;
}

function showActivity() {
  if (running) viewOf(running.request.reply).showActivity(running.request.activity(serverReport));
}

/** Shows the whole chat. Messages that are in their place already stay untouched, and so keep the focus. */
function show() {
  setText($("#title"), chat.title || "Chat");
  $("#system").hidden = !chat.options.system;
  setText($("#system p"), chat.options.system ?? "");

  const wanted = chat.messages.map((message) => viewOf(message).element);
  for (const shown of [...turns.children]) {
    if (!wanted.includes(shown)) shown.remove();
  }
  for (const [index, article] of wanted.entries()) {
    if (turns.children[index] !== article) turns.insertBefore(article, turns.children[index] ?? null);
  }
  for (const message of chat.messages) {
    if (message.role !== "assistant" || message === running?.request.reply) continue;
    const isLast = message === chat.messages.at(-1);
    viewOf(message).showEnded(isLast ? { onRetry: retry, onContinue: continueReply } : null);
  }
  composer.setReplying(Boolean(running));
  showActivity();
  showContext();
}

/** Streams a request's reply into the chat, and stores the chat as it grows. */
async function stream(request) {
  let savedAt = performance.now();
  save();
  await request.run(() => {
    viewOf(request.reply).refresh();
    showActivity();
    showContext();
    if (performance.now() - savedAt < SAVE_PERIOD_MS) return;
    savedAt = performance.now();
    save();
  });
}

/**
 * Opens `next`, which is a chat whose last message is a reply, and has the server write that reply.
 *
 * If nothing of it comes, the chat goes back to what it was, and `onUndone` gives the user's message back.
 */
function ask(next, onUndone = () => {}) {
  const before = chat;
  const addressBefore = isStored() ? chat.id : "";
  const request = new ReplyRequest(next, contextSize);

  async function runToEnd() {
    const error = await stream(request).catch((thrown) => thrown);
    running = null;
    if (!request.hasText) {
      chat = { ...before, options: chat.options };
      composer.moveTo(addressBefore);
      const hasUserLeft = addressId() !== next.id;
      if (!hasUserLeft) setAddress(addressBefore);
    }
    show();
    if (!request.hasText) onUndone();
    if (error) showProblem(error);
    if (!isStored() || chat.id !== next.id) await store.deleteChat(next.id).catch(() => {});
    if (isStored()) await save();
  }

  clearProblem();
  chat = { ...next, updated: Date.now() };
  setAddress(chat.id);
  composer.moveTo(chat.id);
  running = { request, ended: runToEnd() };
  show();
  $("#scroller").scrollTop = 0; // The style sheet reverses the scroller, so this is its end.
  composer.focus();
}

async function send(question) {
  await opening;
  await stopReply(); // Two messages may have waited for the chat.
  const title = chat.title || titleOf(question);
  ask({ ...chat, title, messages: [...chat.messages, question, emptyReply()] }, () => composer.restore(question));
}

/** Editing a message that has later turns makes a copy of the chat, so that those turns are not lost. */
async function edit(question, edited) {
  await stopReply();
  const index = chat.messages.indexOf(question);
  if (index < 0) return; // The stop has put the message back into the box.
  const next = { ...chat, messages: [...chat.messages.slice(0, index), edited, emptyReply()] };
  if (next.messages.length < chat.messages.length) {
    next.id = store.newId();
    next.title = `${chat.title} (edited)`;
  }
  ask(next, () => viewOf(question).edit(edited));
}

function retry() {
  ask({ ...chat, messages: chat.messages.with(-1, emptyReply()) });
}

function continueReply() {
  const { content, reasoning, context } = chat.messages.at(-1);
  ask({ ...chat, messages: chat.messages.with(-1, { ...emptyReply(), content, reasoning, context }) });
}

/** Returns once the reply has ended and is stored. */
async function stopReply() {
  running?.request.stop();
  await running?.ended;
}

function stopOnEscape(event) {
  if (event.key === "Escape" && !event.isComposing && !$("dialog[open]")) stopReply();
}

function saveOptions(options) {
  chat = { ...chat, options };
  show();
  store.saveLastOptions(options).catch(() => {}); // Saving the chat reports a browser that stores nothing.
  if (isStored()) save();
}

/** Returns the stored chat with this id, or else a new chat. */
async function chatWithId(id) {
  try {
    const stored = id && (await store.loadChat(id));
    return stored ? store.checkedChat(stored) : store.newChat(await store.loadLastOptions());
  } catch (error) {
    if (id) showProblem(error);
    return store.newChat({});
  }
}

async function openAddress() {
  await stopReply();
  clearProblem();
  const id = addressId();
  const opened = await chatWithId(id);
  if (id !== addressId()) return; // The user has gone on, and the next call opens that chat.
  chat = opened;
  if (!isStored()) setAddress("");
  const draft = composer.open(addressId());
  show();
  $("#scroller").scrollTop = 0;
  composer.focus();
  await draft;
}

function openAddressInTurn() {
  opening = opening.then(openAddress).catch(showProblem);
}

function startNewChat() {
  if (isStored()) location.hash = "";
  composer.focus();
}

/** Shows what the list or another tab has made of a chat, if that is the open one. */
async function reload(id) {
  if (id !== chat.id || running) return;
  const stored = await chatWithId(id);
  if (id !== chat.id || running) return;
  if (stored.id === id) {
    chat = stored;
    show();
  } else {
    openAddressInTurn(); // It has been deleted.
  }
}

export function startChat() {
  new ChatList({ openId: () => chat.id, release: (id) => id === chat.id && stopReply(), reload });
  store.watchOtherTabs(reload);
  watchServer((report) => {
    serverReport = report;
    contextSize = report.sample?.slots[0].n_ctx ?? contextSize;
    showActivity();
    showContext();
  });
  $("#new-chat").addEventListener("click", startNewChat);
  $("#show-options").addEventListener("click", () => editOptions(chat.options, saveOptions));
  document.addEventListener("keydown", stopOnEscape);
  addEventListener("hashchange", openAddressInTurn);
  openAddressInTurn();
}
