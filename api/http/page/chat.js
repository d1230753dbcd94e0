// The streaming chat. Whatever the model writes is only ever appended as text.

import { $, count, element, perSecond, request, speed } from "./common.js";

const DATA_PREFIX = "data: ";

const turns = $("#turns");
const input = $("#message");
const problem = $("#problem");

let messages = []; // The chat so far. "New chat" replaces the array, so a late reply cannot enter the new chat.
let running = null; // This is the request's AbortController while a reply streams.

/** Yields the JSON events of a streamed reply. Throws if the stream ends before its "[DONE]". */
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith(DATA_PREFIX)) continue;
      const data = line.slice(DATA_PREFIX.length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

/** Returns the line under a finished reply, from the `timings` of its last chunk. */
function summarize(timings, finishReason) {
  let written = `${count(timings.predicted_n)} tokens`;
  if (timings.predicted_ms) {
    const decodedTokens = timings.predicted_n - 1; // The first token comes from prefill.
    written += ` at ${speed(perSecond(decodedTokens, timings.predicted_ms))}`;
  }
  const parts = [written, `${count(timings.prompt_n)} read in ${count(timings.prompt_ms)} ms`];
  if (timings.cache_n) parts.push(`${count(timings.cache_n)} cached`);
  if (finishReason === "length") parts.push("cut off at the limit");
  return parts.join(" · ");
}

/** A user's message and its reply, as the page shows them. `send` owns it while the reply streams. */
class Turn {
  #reasoning = new Text();
  #answer = new Text();
  #footer = element("footer", "", "Reading the prompt");
  #reasoningBox;
  #elements;

  /** Adds the turn to the end of the chat. */
  constructor(question) {
    const heading = element("summary", "", "Reasoning");
    this.#reasoningBox = element("details", "", heading, element("p", "", this.#reasoning));
    this.#reasoningBox.open = true;
    this.#reasoningBox.hidden = true;
    const reply = element("div", "reply", this.#reasoningBox, element("p", "", this.#answer), this.#footer);
    this.#elements = [element("p", "user", question), reply];
    turns.append(...this.#elements);
  }

  get isEmpty() {
    return this.#reasoning.length === 0 && this.#answer.length === 0;
  }

  /** Returns the reply as a message for later requests. */
  toMessage() {
    return { role: "assistant", content: this.#answer.data, reasoning_content: this.#reasoning.data || undefined };
  }

  /** Shows one chunk of the reply. The reasoning folds away when the answer begins. */
  add({ choices, timings }) {
    const { delta, finish_reason: finishReason } = choices[0] ?? {};
    if (delta?.content && this.#answer.length === 0) this.#reasoningBox.open = false;
    this.#reasoning.appendData(delta?.reasoning_content ?? "");
    this.#answer.appendData(delta?.content ?? "");
    this.#reasoningBox.hidden = this.#reasoning.length === 0;
    if (timings) {
      this.#footer.textContent = summarize(timings, finishReason);
    } else if (!this.isEmpty) {
      this.#footer.textContent = "Writing";
    }
  }

  markStopped() {
    this.#footer.textContent = "Stopped";
  }

  remove() {
    for (const shown of this.#elements) shown.remove();
  }
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
}

function showProblem(message) {
  problem.textContent = message;
  problem.hidden = false;
}

/** Puts a message back into the input, before anything that has been typed since. */
function restoreInput(content) {
  input.value = input.value ? `${content}\n${input.value}` : content;
}

/** Asks for the reply to a conversation, and streams it into `turn`. */
async function streamReply(conversation, turn, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ model: "strata", messages: conversation, stream: true }),
    signal,
  });
  for await (const chunk of readChunks(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    turn.add(chunk);
  }
}

/** Sends a message. A reply that is cut short stays in the chat, and a message that got none can be sent again. */
async function send(content) {
  const history = messages;
  const question = { role: "user", content };
  const turn = new Turn(content);
  problem.hidden = true;
  $("#scroller").scrollTop = 0; // The style sheet reverses the scroller, so this is its end.
  input.value = "";
  setRunning(new AbortController());
  try {
    await streamReply([...history, question], turn, running.signal);
  } catch (error) {
    turn.markStopped();
    if (error.name !== "AbortError") showProblem(error.message);
    if (turn.isEmpty) {
      turn.remove();
      const isSameChat = history === messages;
      if (isSameChat) restoreInput(content);
      return;
    }
  } finally {
    setRunning(null);
  }
  history.push(question, turn.toMessage());
}

function submit(event) {
  event.preventDefault();
  if (!running && input.value.trim()) send(input.value);
}

/** Enter sends the message, unless Shift is held or an input method is using the key. */
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#compose").requestSubmit();
}

function stopReply() {
  running?.abort();
}

function startNewChat() {
  stopReply();
  messages = [];
  turns.replaceChildren();
  problem.hidden = true;
  input.focus();
}

$("#compose").addEventListener("submit", submit);
input.addEventListener("keydown", submitOnEnter);
$("#stop").addEventListener("click", stopReply);
$("#clear").addEventListener("click", startNewChat);
