// The streaming chat. Whatever the model writes is only ever appended as text.

import { $, count, element, request, speed } from "./common.js";

const turns = $("#turns"), input = $("#message"), problem = $("#problem");
let messages = [], running = null;

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

function summary({ cache_n, prompt_n, prompt_ms, predicted_n, predicted_ms }, reason) {
  return [
    `${count(predicted_n)} tokens` + (predicted_ms ? ` at ${speed((1000 * (predicted_n - 1)) / predicted_ms)}` : ""),
    `${count(prompt_n)} read in ${count(prompt_ms)} ms`,
    cache_n && `${count(cache_n)} cached`,
    reason === "length" && "cut off at the limit",
  ].filter(Boolean).join(" · ");
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
}

async function send(content) {
  const history = messages, question = { role: "user", content };
  const thoughts = new Text(), answer = new Text(), footer = element("footer", "", "Reading the prompt");
  const reasoning = element("details", "", element("summary", "", "Reasoning"), element("p", "", thoughts));
  const shown = [element("p", "user", content), element("div", "reply", reasoning, element("p", "", answer), footer)];
  reasoning.hidden = reasoning.open = problem.hidden = true;
  turns.append(...shown);
  $("#scroller").scrollTop = 0;
  input.value = "";
  setRunning(new AbortController());
  try {
    const body = JSON.stringify({ model: "strata", messages: [...history, question], stream: true });
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal: running.signal };
    for await (const { error, choices, timings } of chunks(await request("v1/chat/completions", options))) {
      if (error) throw new Error(error.message);
      const { delta, finish_reason } = choices[0] ?? {};
      if (delta?.content && !answer.length) reasoning.open = false;
      thoughts.appendData(delta?.reasoning_content ?? "");
      answer.appendData(delta?.content ?? "");
      reasoning.hidden = !thoughts.length;
      if (timings) footer.textContent = summary(timings, finish_reason);
      else if (thoughts.length + answer.length) footer.textContent = "Writing";
    }
  } catch (error) {
    footer.textContent = "Stopped";
    if (error.name !== "AbortError") Object.assign(problem, { textContent: error.message, hidden: false });
    if (!answer.length && !thoughts.length) {  // nothing came of it, so the message goes back to be sent again
      shown.forEach((part) => part.remove());
      if (history === messages) input.value = [content, input.value].filter(Boolean).join("\n");
      return;
    }
  } finally {
    setRunning(null);
  }
  const reply = { role: "assistant", content: answer.data, reasoning_content: thoughts.data || undefined };
  history.push(question, reply);
}

$("#compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && input.value.trim()) send(input.value);
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#compose").requestSubmit();
});
$("#stop").addEventListener("click", () => running?.abort());
$("#clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren();
  problem.hidden = true;
  input.focus();
});
