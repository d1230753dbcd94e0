// Charts over time, and the map of the experts. Colours are the style sheet's variables, by name.

import { $, element } from "./common.js";

const SPAN_MS = 120_000, LONGEST_GAP_MS = 10_000;

export function legendItem(colour, label, value = "") {
  const swatch = element("i", "");
  swatch.style.background = `var(--${colour})`;
  return element("li", "", swatch, label, " ", element("b", "", value));
}

const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);

/** The top of an axis: a round number of `unit`'s powers, whose half is round too. */
function roundUp(value, unit) {
  const scale = unit ** Math.floor(Math.log(value) / Math.log(unit));
  const power = 10 ** Math.floor(Math.log10(value / scale));
  return [1, 2, 4, 6, 10].map((step) => step * power * scale).find((top) => top >= value);
}

/** Each of `series` has a `label` and a `colour`, and `dots` if no line joins its values. */
export class Chart {
  #samples = [];

  constructor(card, { series, format, leastTop = 2, unit = 1000 }) {
    Object.assign(this, { series, format, leastTop, unit, legend: element("ul", "legend") });
    const svg = svgElement("svg");
    svg.setAttribute("viewBox", "0 0 100 100");
    svg.setAttribute("preserveAspectRatio", "none");
    this.paths = series.map(({ colour, dots }) => {
      const path = svg.appendChild(svgElement("path"));
      Object.assign(path.style, { stroke: `var(--${colour})`, strokeWidth: dots ? 7 : 2 });
      return path;
    });
    this.ticks = [element("span", ""), element("span", "")];
    this.note = element("p", "note");
    const times = element("p", "times", element("span", "", `${SPAN_MS / 60_000} min ago`), element("span", "", "now"));
    card.append(element("div", "chart", ...this.ticks, svg), times, this.legend, this.note);
  }

  /** A value that is not a finite number was not measured at this time. */
  add(at, values, note = "") {
    const samples = (this.#samples = [...this.#samples, { at, values }].filter((one) => one.at >= at - SPAN_MS));
    const most = Math.max(this.leastTop, ...samples.flatMap((one) => one.values).filter(Number.isFinite));
    const top = roundUp(most, this.unit);
    this.ticks.forEach((tick, n) => (tick.textContent = this.format(top / (n + 1))));
    const items = this.series.map(({ label, colour, dots }, n) => {
      const known = samples.filter((one) => Number.isFinite(one.values[n]));
      const steps = known.map((one, k) => {
        const joined = !dots && k && one.at - known[k - 1].at < LONGEST_GAP_MS;
        return `${joined ? "L" : "M"}${100 + (100 * (one.at - at)) / SPAN_MS},${100 - (100 * one.values[n]) / top}h0`;
      });
      this.paths[n].setAttribute("d", steps.join(""));
      return legendItem(colour, label, known.length ? this.format(known.at(-1).values[n]) : "");
    });
    this.legend.replaceChildren(...items);
    this.note.textContent = note;
  }
}

// By the digit that /stats gives each expert.
export const PLACES = [
  { key: "drive", label: "Drive or file cache" },
  { key: "ram", label: "RAM" },
  { key: "locked", label: "Locked RAM" },
  { key: "vram", label: "VRAM" },
];

/** A row for each layer. Experts that have just entered VRAM stand out. */
export class ExpertMap {
  #places = "";

  constructor(card) {
    this.canvas = $("canvas", card);
    for (const type of ["pointermove", "pointerdown"]) {
      this.canvas.addEventListener(type, (event) => this.#point(event, $(".note", card)));
    }
  }

  draw(places, experts, layers) {
    const { canvas } = this, before = this.#places, rows = Math.ceil(places.length / experts);
    Object.assign(this, { experts, layers, rows });
    this.#places = places;
    canvas.hidden = false;
    // Cells are whole pixels, and the browser scales the picture down to fit.
    const width = Math.ceil((canvas.clientWidth * devicePixelRatio) / experts);
    const rowHeight = Math.max(4, Math.min(22, Math.floor(245 / rows)));
    const height = Math.ceil(rowHeight * devicePixelRatio);
    Object.assign(canvas, { width: width * experts, height: height * rows });
    canvas.style.height = `${rowHeight * rows}px`;
    const context = canvas.getContext("2d"), style = getComputedStyle(canvas), gap = Math.ceil(devicePixelRatio);
    const colours = [...PLACES.map(({ key }) => key), "arrived"].map((key) => style.getPropertyValue(`--${key}`));
    const kinds = Array.from(places, (digit, n) => (digit === "3" && before && before[n] !== "3" ? 4 : +digit));
    colours.forEach((colour, kind) => {
      context.fillStyle = colour;
      for (let n = kinds.indexOf(kind); n >= 0; n = kinds.indexOf(kind, n + 1)) {
        const x = (n % experts) * width, y = Math.floor(n / experts) * height;
        context.fillRect(x, y, width - gap * (width > 8 * gap), height - gap);
      }
    });
  }

  #point({ offsetX, offsetY }, note) {
    const expert = Math.floor((offsetX / this.canvas.clientWidth) * this.experts);
    const layer = Math.floor((offsetY / this.canvas.clientHeight) * this.rows);
    const place = expert >= 0 && expert < this.experts && PLACES[this.#places[layer * this.experts + expert]];
    const row = layer < this.layers ? `Layer ${layer}` : "Draft layer";
    if (place) note.textContent = `${row}, expert ${expert}: ${place.label}`;
  }
}
