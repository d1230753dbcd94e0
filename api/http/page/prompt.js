// Turns a chat into a request's messages, and shortens those that do not fit in the context.

const SHORTEST_HALVED_REPLY = 64; // characters; less than this tells the model nothing worth the room

function quotedFile({ name, text }) {
  const backtickRuns = text.match(/`{3,}/g) ?? [];
  const fence = "`".repeat(1 + backtickRuns.reduce((longest, run) => Math.max(longest, run.length), 2));
  return `${name}:\n${fence}\n${text.trimEnd()}\n${fence}`;
}

function requestMessage({ role, content, reasoning, attachments }) {
  if (role === "assistant") return { role, content, reasoning_content: reasoning || undefined };
  const files = attachments.filter((attachment) => !attachment.url);
  const text = [...files.map(quotedFile), content].filter(Boolean).join("\n\n");
  const pictures = attachments.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: pictures.length > 0 ? [...pictures, { type: "text", text }] : text };
}

/** Returns the body of a request. If the last message is a reply, the model goes on with it. */
export function requestBody(messages, { system, ...sampling }) {
  const opening = system ? [{ role: "system", content: system }] : [];
  return {
    ...sampling,
    model: "strata",
    messages: [...opening, ...messages.map(requestMessage)],
    continue_final_message: messages.at(-1).role === "assistant",
    stream: true,
  };
}

function secondHalf(text) {
  const characters = Array.from(text);
  return characters.slice(characters.length / 2).join("");
}

/** Returns a reply without its reasoning, or else without its first half, or null if it is short already. */
function shorterReply(reply) {
  if (reply.reasoning && reply.content) return { ...reply, reasoning: "" };
  const part = reply.content ? "content" : "reasoning";
  return reply[part].length > SHORTEST_HALVED_REPLY ? { ...reply, [part]: secondHalf(reply[part]) } : null;
}

/**
 * Returns less of a conversation, or null if nothing can go. docs/chat.md gives the order in which its parts go.
 *
 * Half of the turns go at once, since every cut makes the server read the whole prompt again.
 */
export function shortened(messages) {
  const replies = Math.floor(messages.length / 2);
  if (replies > 1) return messages.slice(2 * Math.floor(replies / 2));
  if (replies === 0) return null;
  const [question, reply, ...newQuestion] = messages;
  const shorter = shorterReply(reply);
  if (shorter) return [question, shorter, ...newQuestion];
  return newQuestion.length > 0 ? newQuestion : null;
}
