// How the page shows a user's message and a reply.

import { attachmentItem } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { count, duration, element, quietButton, setText, speed } from "./common.js";
import { fitToText, submitOnEnter } from "./composer.js";
import { MarkdownView } from "./markdown.js";

const LEAST_PAUSE_MS = 40; // between two renderings of a reply that streams
const PAUSE_PER_RENDERING_MS = 4; // for each ms that the last one took, since the browser may share the engine's CPU
const NOTE_OF_ENDING = {
  stopped: "Stopped",
  failed: "Cut short by an error",
  interrupted: "Cut short when the page closed",
};

/** A user's message, which can turn into a form to edit it. */
export class QuestionView {
  element = element("article", "question");
  #question;
  #onEdit;

  /** `onEdit` gets the edited message. */
  constructor(question, onEdit) {
    this.#question = question;
    this.#onEdit = onEdit;
    this.#show();
  }

  /** Opens the form, with a message in it. */
  edit({ content, attachments }) {
    const area = element("textarea", "", content);
    area.ariaLabel = "Edit the message";
    const kept = new Set(attachments);
    const list = element("ul", "attachments");
    for (const attachment of attachments) {
      const item = attachmentItem(attachment, () => {
        kept.delete(attachment);
        item.remove();
        area.focus();
      });
      list.append(item);
    }
    const cancel = () => this.#show().focus();
    const submit = () => {
      if (!area.value.trim() && kept.size === 0) return;
      this.#onEdit({ role: "user", content: area.value, attachments: [...kept] });
    };
    const buttons = element("div", "buttons", quietButton("Cancel", cancel), quietButton("Save and send", submit));
    const form = element("form", "", list, area, buttons);
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      cancel();
    });
    area.addEventListener("input", () => fitToText(area));
    submitOnEnter(area, submit);
    this.element.replaceChildren(form);
    fitToText(area);
    area.focus();
    area.setSelectionRange(content.length, content.length);
  }

  /** Shows the message, and returns its button Edit. */
  #show() {
    const { content, attachments } = this.#question;
    const text = element("p", "text", content);
    text.hidden = !content;
    const editButton = quietButton("Edit", () => this.edit(this.#question));
    this.element.replaceChildren(
      element("ul", "attachments", ...attachments.map((attachment) => attachmentItem(attachment))),
      text,
      element("footer", "", copyButton(() => content), editButton),
    );
    return editButton;
  }
}

function describeTimings(timings) {
  let written = `${count(timings.predicted_n)} tokens`;
  if (timings.predicted_per_second) written += ` at ${speed(timings.predicted_per_second)}`;
  let prompt = `${count(timings.cache_n + timings.prompt_n)} prompt tokens in ${duration(timings.prompt_ms)}`;
  if (timings.cache_n) prompt += `, ${count(timings.cache_n)} cached`;
  return `${written} · ${prompt}`;
}

function describeEnding({ ending, timings, context }) {
  if (ending in NOTE_OF_ENDING) return NOTE_OF_ENDING[ending];
  const parts = timings ? [describeTimings(timings)] : [];
  if (ending === "length") parts.push(context?.used >= context?.size ? "the context is full" : "cut off at the limit");
  return parts.join(" · ");
}

/** Says what the model did not see of the chat, or returns "" if it saw everything. */
function describeOmissions({ leftOut, isCut } = {}) {
  const omissions = [];
  if (leftOut) omissions.push(`the first ${count(leftOut)} messages`);
  if (isCut) omissions.push("the start of the last reply");
  return omissions.length > 0 ? `To fit the context, ${omissions.join(" and ")} had to be left out.` : "";
}

/** A reply, with its reasoning and a line that says how it is going or how it ended. */
export class ReplyView {
  #reply;
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #reasoningBox = element("details", "reasoning", element("summary", "", "Reasoning"), this.#reasoning.element);
  #omissions = element("p", "note omissions");
  #note = element("span", "");
  #copyButton = copyButton(() => this.#reply.content || this.#reply.reasoning);
  #buttons = element("div", "");
  #footer = element("footer", "", this.#note, this.#buttons);
  #hasAnswer = null;
  #timer = null;
  #pauseMs = LEAST_PAUSE_MS;
  element = element("article", "reply", this.#omissions, this.#reasoningBox, this.#answer.element, this.#footer);

  constructor(reply) {
    this.#reply = reply;
    this.#render();
  }

  /** Shows what has been added to the reply, after a short pause that gathers several tokens. */
  refresh() {
    this.#timer ??= setTimeout(() => this.#render(), this.#pauseMs);
  }

  showActivity(activity) {
    this.element.ariaBusy = "true";
    setText(this.#note, activity);
  }

  /** Shows the reply as ended. Only a chat's last reply has `actions`, which are `onRetry` and `onContinue`. */
  showEnded(actions) {
    const reply = this.#reply;
    this.#render();
    this.element.ariaBusy = "false";
    setText(this.#note, describeEnding(reply));
    const buttons = [this.#copyButton];
    if (actions) buttons.push(quietButton("Retry", actions.onRetry));
    if (actions && reply.ending !== "complete") buttons.push(quietButton("Continue", actions.onContinue));
    // Replacing the same buttons would only take the focus from one of them.
    if (this.#buttons.children.length !== buttons.length) this.#buttons.replaceChildren(...buttons);
  }

  /** The reasoning is open until the answer begins. Apart from that moment, the user decides. */
  #render() {
    const startedAt = performance.now();
    const { content, reasoning, context } = this.#reply;
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#hasAnswer !== Boolean(content)) this.#reasoningBox.open = !content;
    this.#hasAnswer = Boolean(content);
    this.#reasoningBox.hidden = !reasoning;
    this.#reasoning.show(reasoning);
    this.#answer.show(content);
    setText(this.#omissions, describeOmissions(context));
    this.#pauseMs = Math.max(LEAST_PAUSE_MS, PAUSE_PER_RENDERING_MS * (performance.now() - startedAt));
  }
}
