// Asks the server for a reply, and streams it into its message.

import { percent } from "./common.js";
import { requestBody, shortened } from "./prompt.js";
import { ServerError, request } from "./server.js";
import { NOT_RESPONDING } from "./status.js";

const DATA_PREFIX = "data: ";
const CONTENT_TOO_LARGE = 413;
const INTERNAL_ERROR = 500;
const CONNECTION_LOST = "The connection to the server was lost during the reply.";
const TOO_LONG = "This message is too long for the model's context. Shorten it, or remove an attachment.";
const TOO_LARGE = "This message has more bytes than the server takes. Remove an attachment.";

/** Returns a reply of which nothing has come. It counts as interrupted until it ends, in case the page closes first. */
export function emptyReply() {
  return { role: "assistant", content: "", reasoning: "", ending: "interrupted" };
}

export function isEmpty(reply) {
  return !reply.content && !reply.reasoning;
}

/** Yields the JSON events of a streamed reply. Throws if the stream ends before its "[DONE]". */
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(CONNECTION_LOST);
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

function isOverflow(error) {
  return error.code === "context_length_exceeded" || error.status === CONTENT_TOO_LARGE;
}

/** The request for the last message of a chat, which is a reply. It owns that message until `run` has returned. */
export class ReplyRequest {
  hasText = false; // The server has added something to the reply.
  #controller = new AbortController();
  #promptTokens = null; // It is known once the server has taken the request.
  #hasSlot = false;
  #messages;
  #options;
  #context;

  /** `context` is the size of the server's context in tokens, or null if that is not known. */
  constructor({ messages, options }, context) {
    this.reply = messages.at(-1);
    this.#messages = messages;
    this.#options = options;
    this.#context = context;
  }

  stop() {
    this.#controller.abort();
  }

  /** Calls `onChange` after each addition to the reply. Sets the reply's `ending`, and throws if that is "failed". */
  async run(onChange) {
    const { reply } = this;
    try {
      for await (const chunk of readChunks(await this.#open())) {
        if (chunk.error) throw new ServerError(chunk.error.message, { status: INTERNAL_ERROR });
        this.#add(chunk);
        onChange();
      }
    } catch (error) {
      const isStopped = this.#controller.signal.aborted;
      reply.ending = isStopped ? "stopped" : "failed";
      if (!isStopped) throw error;
    }
  }

  /** Says what the request is doing, given a report of `watchServer`. */
  activity({ status, sample }) {
    if (status === NOT_RESPONDING) return "The server is not responding";
    if (this.hasText) return this.reply.content ? "Writing" : "Reasoning";
    if (this.#promptTokens === null || !sample) return "Sending";
    if (sample.state !== "loaded") return "Waiting for the model to load";
    // Slots hold no text, so this request's is known by the length of its prompt.
    const slot = sample.slots.find((one) => one.n_tokens === this.#promptTokens);
    if (slot) {
      this.#hasSlot = true;
      return `Reading the prompt, ${percent(slot.n_read / slot.n_tokens)}`;
    }
    return sample.waiting > 0 && !this.#hasSlot ? "Queued behind other requests" : "Waiting for the first token";
  }

  /** What the last request left out stays out, so that the server finds the rest in its prefix cache. */
  #leftOutBefore() {
    const earlier = this.#messages.findLast((message) => message.context);
    return earlier?.context.size === this.#context ? earlier.context.leftOut : 0;
  }

  /** Returns the response to the longest end of the chat that the server takes. */
  async #open() {
    const all = isEmpty(this.reply) ? this.#messages.slice(0, -1) : this.#messages;
    let messages = all.slice(this.#leftOutBefore());
    while (true) {
      try {
        const response = await request("v1/chat/completions", {
          method: "POST",
          headers: { "Content-Type": "application/json" },
          body: JSON.stringify(requestBody(messages, this.#options)),
          signal: this.#controller.signal,
        });
        this.#promptTokens = Number(response.headers.get("Strata-Prompt-Tokens"));
        const leftOut = all.length - messages.length;
        const isCut = messages.some((message, index) => message !== all[leftOut + index]);
        this.reply.context = { size: this.#context, used: this.#promptTokens, leftOut, isCut };
        return response;
      } catch (error) {
        if (!isOverflow(error)) throw error;
        messages = shortened(messages);
        if (!messages) throw new Error(error.status === CONTENT_TOO_LARGE ? TOO_LARGE : TOO_LONG);
      }
    }
  }

  #add({ choices, timings }) {
    const { reply } = this;
    const { delta, finish_reason: finishReason } = choices[0];
    reply.reasoning += delta.reasoning_content ?? "";
    reply.content += delta.content ?? "";
    this.hasText = true;
    if (finishReason) {
      reply.ending = finishReason === "length" ? "length" : "complete";
      reply.timings = timings;
      reply.context.used = this.#promptTokens + timings.predicted_n;
    } else {
      reply.context.used += 1; // A chunk is nearly always one token, and the last chunk has the exact number.
    }
  }
}
