// Asks for /stats once a second while the tab is visible, and shows what changed.

import { Chart, ExpertMap, PLACES, legendItem } from "./charts.js";
import { $, bytes, count, element, percent, request, speed } from "./common.js";

const PERIOD_MS = 1000;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const change = (now, last) => Object.fromEntries(Object.keys(now).map((key) => [key, now[key] - last[key]]));
const finished = (totals) => totals.requests - totals.failed - totals.cancelled;
const series = (...pairs) => pairs.map(([label, colour, dots]) => ({ label, colour, dots }));

const decode = new Chart($("#decode"), {
  series: series(["All streams", "blue"], ["Finished replies", "orange", true]),
  format: speed,
});
const prompts = new Chart($("#prompts"), { series: series(["Finished requests", "green", true]), format: speed });
const hits = new Chart($("#hits"), {
  series: series(["In VRAM", "orange"], ["Fetched", "blue"], ["On the CPU", "green"]),
  format: percent,
  leastTop: 1,
});
const queue = new Chart($("#queue"), { series: series(["Running", "blue"], ["Waiting", "pink"]), format: count });
const memory = new Chart($("#memory"), {
  series: series(["Experts in VRAM", "orange"], ["KV pages", "blue"], ["Conversations in RAM", "green"]),
  format: bytes,
  leastTop: 2 << 20,
  unit: 1024,
});
const map = new ExpertMap($("#map"));

function headline(card, text) {
  $(`${card} h2 b`).textContent = text;
}

function showSpeeds(now, last) {
  const { totals } = now, ended = change(totals, last.totals);
  const replying = (of) => (1000 * (of.reply_tokens - finished(of))) / of.reply_ms;
  const reading = (of) => (1000 * (of.prompt_tokens - of.cached_tokens)) / of.prompt_ms;
  const drafts = totals.drafts ? `, ${percent(totals.drafts_accepted / totals.drafts)} of the drafts kept` : "";
  const streamed = (1000 * (now.generated - last.generated)) / (now.at - last.at);
  decode.add(now.at, [streamed, replying(ended)], `${count(totals.reply_tokens)} tokens so far${drafts}`);
  headline("#decode", totals.reply_ms ? `mean ${speed(replying(totals))}` : "");
  const cached = totals.prompt_tokens ? `, ${percent(totals.cached_tokens / totals.prompt_tokens)} of them cached` : "";
  prompts.add(now.at, [reading(ended)], `${count(totals.prompt_tokens)} tokens so far${cached}`);
  headline("#prompts", totals.prompt_ms ? `mean ${speed(reading(totals))}` : "");
}

function showExperts({ at, cache, experts, layers }, last) {
  headline("#map", `${layers} layers × ${count(experts)}`);
  if (!cache) {
    $("#map canvas").hidden = true;
    $("#map .legend").replaceChildren();
    $("#map .note").textContent = "There is no GPU, so every expert is read where the model's file is mapped.";
    return hits.add(at, [], "There is no GPU, so the CPU computes every expert.");
  }
  const picks = change(cache.picks, last.cache.picks), all = sum(Object.values(picks));
  const shares = [picks.hit, picks.fetch, picks.cpu].map((some) => some / all), ever = sum(Object.values(cache.picks));
  hits.add(at, shares, `Aiming to fetch ${percent(cache.pcie_share)} of the misses`);
  headline("#hits", ever ? `mean ${percent(cache.picks.hit / ever)}` : "");
  map.draw(cache.places, experts, layers);
  const used = PLACES.filter(({ key }) => cache.counts[key]).reverse();
  const items = used.map(({ key, label }) => legendItem(key, label, count(cache.counts[key])));
  $("#map .legend").replaceChildren(...items, legendItem("arrived", "Just entered VRAM"));
}

/** Each part is a colour and its weight. */
function bar(parts) {
  const pieces = parts.filter(([, weight]) => weight > 0).map(([colour, weight]) => {
    const piece = element("span", "");
    Object.assign(piece.style, { background: `var(--${colour})`, flexGrow: weight });
    return piece;
  });
  return element("div", "bar", ...pieces);
}

function showQueue({ at, slots, waiting, totals }) {
  const running = slots.filter((slot) => slot.is_processing).length;
  const others = ["cancelled", "failed", "refused"].flatMap((end) => (totals[end] ? `${totals[end]} ${end}` : []));
  queue.add(at, [running, waiting], [`${count(finished(totals))} finished`, ...others].join(", "));
  headline("#queue", waiting ? `${waiting} waiting` : "");
  headline("#slots", `${running} of ${slots.length}, sharing ${count(slots[0].n_ctx)} tokens`);
  const rows = slots.map(({ is_processing, n_ctx, n_tokens = 0, n_read = 0 }) => {
    const unread = n_tokens - n_read - 1;  // the last token always waits for the next window
    const text = `${unread > 0 ? `Reading, ${count(n_read)} of` : "Decoding,"} ${count(n_tokens)} tokens`;
    const parts = [["blue", n_read], ["green", unread], ["track", n_ctx - n_tokens]];
    return element("div", "slot", element("span", "", is_processing ? text : "Free"), bar(parts));
  });
  $("#slots > div").replaceChildren(...rows);
}

function showPlan({ planned }) {
  const colours = ["orange", "blue", "green", "pink", "violet", "yellow", "drive"];
  const tiers = [...new Set(planned.map((row) => row.tier))].map((tier) => {
    const rows = planned.filter((row) => row.tier === tier).sort((a, b) => b.bytes - a.bytes);
    const coloured = rows.map((row, n) => ({ ...row, colour: colours[n % colours.length] }));
    return element(
      "div", "tier",
      element("h3", "", tier, element("b", "", bytes(sum(rows.map((row) => row.bytes))))),
      bar(coloured.map((row) => [row.colour, row.bytes])),
      element("ul", "legend", ...coloured.map((row) => legendItem(row.colour, row.use, bytes(row.bytes)))),
    );
  });
  $("#tiers > div").replaceChildren(...tiers);
}

function show(now, last) {
  if (now === last) {
    $("#model").textContent = `${now.model} on ${now.gpu ?? "the CPU"}`;
    $("#map .note").textContent = "A row for each layer. Point at an expert to name it.";
    showPlan(now);
  }
  showSpeeds(now, last);
  showExperts(now, last);
  showQueue(now);
  const stored = `${count(now.conversations)} stored conversation${now.conversations === 1 ? "" : "s"}`;
  memory.add(now.at, [now.cache?.vram_bytes, now.kv_bytes, now.stored_bytes], stored);
}

function setStatus(text) {
  if ($("#status").textContent !== text) $("#status").textContent = text;
  document.body.classList.toggle("live", text === "Ready" || text === "Busy");
}

// Changes are taken only between neighbouring samples: after a pause or a failure, the server may be another.
for (let last = null; ; await new Promise((resolve) => setTimeout(resolve, PERIOD_MS))) {
  while (document.hidden) {
    last = null;
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
  const now = await request("stats").then((response) => response.json()).catch(({ status }) => {
    setStatus(status ? ({ 401: "Needs a key", 503: "Loading the model" }[status] ?? `Error ${status}`) : "Offline");
    return null;
  });
  if (now) {
    now.at = performance.now();
    show(now, last?.model === now.model && last.totals.requests <= now.totals.requests ? last : now);
    setStatus(now.slots.some((slot) => slot.is_processing) ? "Busy" : "Ready");
  }
  last = now;
}
