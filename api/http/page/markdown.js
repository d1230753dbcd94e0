// Renders what the model writes. It stays inert in three ways: the parser takes HTML for text and makes no picture,
// DOMPurify lets only the elements of Markdown through, and the page's policy forbids scripts and other hosts.

import { copyButton } from "./clipboard.js";
import { element } from "./common.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import highlighter from "./vendor/highlight/highlight.min.js";
import { Marked } from "./vendor/marked/marked.esm.js";

const LONGEST_HIGHLIGHTED_CODE = 50_000; // characters; longer code would make the page stutter while it streams
const LINE_BREAK_TAG = /^<br ?\/?>/i; // It is the only way to break a line in a table's cell, so models use it.

const MARKDOWN_RULES = {
  ALLOWED_TAGS: [
    ...["p", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "blockquote", "ul", "ol", "li", "pre"],
    ...["table", "thead", "tbody", "tr", "th", "td"],
    ...["a", "br", "code", "em", "strong", "del"],
  ],
  ALLOWED_ATTR: ["href", "start", "align", "class"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const CODE_RULES = { ALLOWED_TAGS: ["span"], ALLOWED_ATTR: ["class"], RETURN_DOM_FRAGMENT: true };

// A tokenizer that returns undefined matches nothing, so what it would have taken stays text.
const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => undefined,
    tag: (source) => (LINE_BREAK_TAG.test(source) ? false : undefined), // False defers to marked's own tokenizer.
  },
  renderer: {
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

/** Gives a block of code its colours, and a caption with its language and a button to copy it. */
function decorateCode(pre) {
  const code = pre.firstElementChild;
  const text = code.textContent.replace(/\n$/, "");
  const language = code.classList[0]?.replace("language-", "") ?? "";
  code.removeAttribute("class");
  if (highlighter.getLanguage(language) && text.length <= LONGEST_HIGHLIGHTED_CODE) {
    code.replaceChildren(DOMPurify.sanitize(highlighter.highlight(text, { language }).value, CODE_RULES));
  }
  const caption = element("div", "caption note", element("span", "", language), copyButton(() => text));
  const frame = element("div", "code", caption);
  pre.replaceWith(frame);
  frame.append(pre);
}

function makeScrollable(table) {
  const frame = element("div", "table");
  table.replaceWith(frame);
  frame.append(table);
}

function renderBlock(html) {
  const block = element("div", "", DOMPurify.sanitize(html, MARKDOWN_RULES));
  block.querySelectorAll("pre").forEach(decorateCode);
  block.querySelectorAll("table").forEach(makeScrollable);
  for (const link of block.querySelectorAll("a[href]")) {
    link.target = "_blank";
    link.rel = "noreferrer";
    link.title = link.href;
  }
  return block;
}

/** A text that may grow, as Markdown. Blocks that have not changed keep their elements, and so the user's selection. */
export class MarkdownView {
  element = element("div", "markdown");
  #text = "";
  #blocks = []; // the HTML of each of the element's children

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    let blocks;
    try {
      blocks = marked.lexer(text).map((token) => marked.parser([token]));
    } catch {
      // The parser recurses, so a model that repeats ">" for thousands of tokens overflows the stack.
      this.element.replaceChildren(element("p", "", text));
      this.#blocks = [];
      return;
    }
    blocks = blocks.filter(Boolean);
    const firstChange = blocks.findIndex((html, index) => html !== this.#blocks[index]);
    const kept = firstChange < 0 ? blocks.length : firstChange;
    while (this.element.children.length > kept) this.element.lastChild.remove();
    for (const html of blocks.slice(kept)) this.element.append(renderBlock(html));
    this.#blocks = blocks;
  }
}
