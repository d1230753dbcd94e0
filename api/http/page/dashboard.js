// Shows each sample of the server's state in the dashboard's cards.
//
// A sample is a body of /stats, with the time in ms at which it came as `at`. The server's counters only grow, so rates
// come from the difference between a sample and the previous one.

import { Chart, legendItem, stackedBar } from "./charts.js";
import { $, bytes, count, element, perSecond, percent, speed } from "./common.js";
import { ExpertMap } from "./expert_map.js";
import { watchServer } from "./status.js";

const MIB = 1024 * 1024;
const PLAN_COLOURS = ["orange", "blue", "green", "pink", "violet", "yellow", "drive"];
const NOT_LOADED = "The model is not loaded. The next request loads it.";

const decodeChart = new Chart($("#decode"), {
  series: [
    { label: "All streams", colour: "blue" },
    { label: "Finished replies", colour: "orange", dots: true },
  ],
  format: speed,
});
const prefillChart = new Chart($("#prompts"), {
  series: [{ label: "Finished requests", colour: "green", dots: true }],
  format: speed,
});
const hitRateChart = new Chart($("#hits"), {
  series: [
    { label: "In VRAM", colour: "orange" },
    { label: "Fetched", colour: "blue" },
    { label: "On the CPU", colour: "green" },
  ],
  format: percent,
  leastTop: 1,
});
const queueChart = new Chart($("#queue"), {
  series: [
    { label: "Running", colour: "blue" },
    { label: "Waiting", colour: "pink" },
  ],
  format: count,
});
const memoryChart = new Chart($("#memory"), {
  series: [
    { label: "Process in RAM", colour: "violet" },
    { label: "Experts in VRAM", colour: "orange", isOptional: true },
    { label: "KV pages", colour: "blue" },
    { label: "Conversations in RAM", colour: "green" },
  ],
  format: bytes,
  leastTop: 2 * MIB,
  unit: 1024,
});
const expertMap = new ExpertMap($("#map"));

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** Returns how much each of an object's counters has grown. */
function growth(counters, earlier) {
  return Object.fromEntries(Object.keys(counters).map((name) => [name, counters[name] - earlier[name]]));
}

function finishedRequests(totals) {
  return totals.requests - totals.failed - totals.cancelled;
}

function decodeSpeed(totals) {
  return perSecond(totals.decoded_tokens, totals.reply_ms);
}

function prefillSpeed(totals) {
  return perSecond(totals.prompt_tokens - totals.cached_tokens, totals.prompt_ms);
}

function busySlots(slots) {
  return slots.filter((slot) => slot.is_processing).length;
}

/** Sets the text beside a card's title. */
function setHeadline(cardSelector, text) {
  $(`${cardSelector} h2 b`).textContent = text;
}

function showDecoding(sample, previous) {
  const { totals } = sample;
  const ofAllStreams = perSecond(sample.generated - previous.generated, sample.at - previous.at);
  const ofFinishedReplies = decodeSpeed(growth(totals, previous.totals));
  let note = `${count(sample.generated)} tokens so far`;
  if (totals.drafts) note += `, ${percent(totals.drafts_accepted / totals.drafts)} of the drafts kept`;
  decodeChart.add(sample.at, [ofAllStreams, ofFinishedReplies], note);
  setHeadline("#decode", totals.reply_ms ? `mean ${speed(decodeSpeed(totals))}` : "");
}

function showPrefill({ at, totals }, previous) {
  let note = `${count(totals.prompt_tokens)} tokens so far`;
  if (totals.prompt_tokens) note += `, ${percent(totals.cached_tokens / totals.prompt_tokens)} of them cached`;
  prefillChart.add(at, [prefillSpeed(growth(totals, previous.totals))], note);
  setHeadline("#prompts", totals.prompt_ms ? `mean ${speed(prefillSpeed(totals))}` : "");
}

function showHitRate({ at, cache }, previous) {
  if (!cache) {
    hitRateChart.add(at, [], NOT_LOADED);
    return;
  }
  const recent = growth(cache.picks, (previous.cache ?? cache).picks);
  const recentPicks = sum(Object.values(recent));
  const shares = [recent.hit, recent.fetch, recent.cpu].map((picks) => picks / recentPicks);
  hitRateChart.add(at, shares, `Aiming to fetch ${percent(cache.pcie_share)} of the misses`);
  const allPicks = sum(Object.values(cache.picks));
  setHeadline("#hits", allPicks ? `mean ${percent(cache.picks.hit / allPicks)}` : "");
}

function showExpertMap(sample) {
  setHeadline("#map", `${sample.layers} layers × ${count(sample.experts)}`);
  if (sample.cache) {
    expertMap.show(sample);
  } else {
    expertMap.hide(NOT_LOADED);
  }
}

function showQueue({ at, slots, waiting, totals }) {
  const endings = [`${count(finishedRequests(totals))} finished`];
  for (const ending of ["cancelled", "failed", "refused"]) {
    if (totals[ending]) endings.push(`${totals[ending]} ${ending}`);
  }
  queueChart.add(at, [busySlots(slots), waiting], endings.join(", "));
  setHeadline("#queue", waiting ? `${waiting} waiting` : "");
}

/** Returns a sequence slot's row: what it is doing, and a bar of the context with its read and unread tokens. */
function slotRow({ is_processing: isBusy, n_ctx: context, n_tokens: tokens = 0, n_read: read = 0 }) {
  const unread = tokens - read - 1; // The last token always waits for the next window.
  let activity;
  if (!isBusy) {
    activity = "Free";
  } else if (unread > 0) {
    activity = `Reading, ${count(read)} of ${count(tokens)} tokens`;
  } else {
    activity = `Decoding, ${count(tokens)} tokens`;
  }
  const bar = stackedBar([
    { colour: "blue", size: read },
    { colour: "green", size: unread },
    { colour: "track", size: context - tokens },
  ]);
  return element("div", "slot", element("span", "", activity), bar);
}

function showSlots({ slots }) {
  setHeadline("#slots", `${busySlots(slots)} of ${slots.length}, sharing ${count(slots[0].n_ctx)} tokens`);
  $("#slots > div").replaceChildren(...slots.map(slotRow));
}

function cardTitle({ gpu, first_layer: first, layers }) {
  return `GPU ${gpu}, ${layers > 1 ? `layers ${first} to ${first + layers - 1}` : `layer ${first}`}`;
}

/** Returns a card's row: its layers and hit rate, and a bar of its experts with those that it has cached. */
function cardRow(card) {
  const cached = card.cache?.experts ?? 0;
  const facts = [`${cardTitle(card)}: ${card.name}`, `${count(cached)} of ${count(card.experts)} experts cached`];
  const allPicks = sum(Object.values(card.cache?.picks ?? {}));
  if (allPicks) facts.push(`${percent(card.cache.picks.hit / allPicks)} hits`);
  const bar = stackedBar([
    { colour: "blue", size: cached },
    { colour: "track", size: card.experts - cached },
  ]);
  return element("div", "slot", element("span", "", facts.join(", ")), bar);
}

function showCards({ cards }) {
  $("#cards").hidden = cards.length < 2;
  $("#cards > div").replaceChildren(...(cards.length < 2 ? [] : cards.map(cardRow)));
}

function showMemory(sample) {
  const noun = sample.conversations === 1 ? "conversation" : "conversations";
  const sizes = [sample.process_bytes, sample.cache?.vram_bytes, sample.kv_bytes, sample.stored_bytes];
  memoryChart.add(sample.at, sizes, `${count(sample.conversations)} stored ${noun}`);
}

/** Returns the heading, the bar and the legend of one tier of the memory plan, with its largest use first. */
function tierSection(tier, uses) {
  const rows = uses.sort((a, b) => b.bytes - a.bytes);
  const parts = rows.map((row, index) => ({
    label: row.use,
    size: row.bytes,
    colour: PLAN_COLOURS[index % PLAN_COLOURS.length],
  }));
  const totalBytes = sum(parts.map((part) => part.size));
  const heading = element("h3", "", tier, element("b", "", bytes(totalBytes)));
  const items = parts.map(({ colour, label, size }) => legendItem(colour, label, bytes(size)));
  return element("div", "tier", heading, stackedBar(parts), element("ul", "legend", ...items));
}

/** Shows what stays the same for as long as the model stays loaded. */
function showSetup({ model, gpu, cards, planned }) {
  $("#model").textContent = `${model} on ${gpu ?? "the CPU"}`;
  $("#hits").hidden = !gpu;
  $("#map").hidden = !gpu;
  $("#slots").classList.toggle("wide", !gpu); // It fills the row that the missing hit rate leaves half empty.
  expertMap.showHint();
  const isSplit = cards.length > 1;
  const tierOf = ({ tier, stage }) => (isSplit && stage !== null ? `${tier} of ${cardTitle(cards[stage])}` : tier);
  const usesOf = (tier) => planned.filter((row) => tierOf(row) === tier);
  const tiers = new Set(planned.map(tierOf));
  $("#tiers > div").replaceChildren(...Array.from(tiers, (tier) => tierSection(tier, usesOf(tier))));
}

/** Tells whether the counters of a sample go on from those of the one before. A restart or a load begins them anew. */
function continues(sample, previous) {
  if (!previous) return false;
  const isSameServer = previous.model === sample.model && previous.totals.requests <= sample.totals.requests;
  return isSameServer && previous.loads === sample.loads && previous.generated <= sample.generated;
}

/** Shows a sample. `previous` is null, or else the sample before. */
function show(sample, previous) {
  const goesOn = continues(sample, previous);
  if (!goesOn) showSetup(sample);
  // Against itself, a sample gives rates of 0 / 0, which the charts take as not measured.
  const baseline = goesOn ? previous : sample;
  showDecoding(sample, baseline);
  showPrefill(sample, baseline);
  showHitRate(sample, baseline);
  showExpertMap(sample);
  showCards(sample);
  showQueue(sample);
  showSlots(sample);
  showMemory(sample);
}

/** No rate is taken across a pause or a failure, since another server may answer after it. */
export function startDashboard() {
  let previous = null;
  watchServer(({ sample }) => {
    if (sample) show(sample, previous);
    previous = sample;
  });
}
