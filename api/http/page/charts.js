// Charts over time, stacked bars, and their legends. A colour is the name of one of the style sheet's variables.

import { element } from "./common.js";

const SPAN_MINUTES = 2;
const SPAN_MS = SPAN_MINUTES * 60_000;
const LONGEST_GAP_MS = 10_000; // No line joins values that lie further apart, since nothing is known between them.
const VIEW_SIZE = 100; // the width and the height of a chart in its own units, which are stretched to fit its card
const LINE_WIDTH_PX = 2;
const DOT_WIDTH_PX = 7;
const ROUND_MULTIPLES = [1, 2, 4, 6, 10]; // The half of each is round too, which the middle tick needs.

function cssColour(colour) {
  return `var(--${colour})`;
}

/** Returns an entry of a legend: a swatch, its label, and perhaps a value. */
export function legendItem(colour, label, value = "") {
  const swatch = element("i", "");
  swatch.style.background = cssColour(colour);
  return element("li", "", swatch, label, " ", element("b", "", value));
}

/** Returns a horizontal bar. Each part has a `colour`, and a `size` that sets its share of the width. */
export function stackedBar(parts) {
  const bar = element("div", "bar");
  for (const { colour, size } of parts.filter((part) => part.size > 0)) {
    const piece = element("span", "");
    piece.style.background = cssColour(colour);
    piece.style.flexGrow = size;
    bar.append(piece);
  }
  return bar;
}

function svgElement(tag) {
  return document.createElementNS("http://www.w3.org/2000/svg", tag);
}

/** Returns the least round number that is at least `value`. With a `unit` of 1024, it is round in KiB, MiB or GiB. */
function roundUp(value, unit) {
  const powerOfUnit = unit ** Math.floor(Math.log(value) / Math.log(unit));
  const powerOfTen = 10 ** Math.floor(Math.log10(value / powerOfUnit));
  const candidates = ROUND_MULTIPLES.map((multiple) => multiple * powerOfTen * powerOfUnit);
  return candidates.find((candidate) => candidate >= value);
}

/** Returns the SVG path of some points, in a chart whose right edge is the time `now` and whose top is `top`. */
function pathThrough(points, { now, top, dots }) {
  let path = "";
  let previous = null;
  for (const point of points) {
    const x = VIEW_SIZE + (VIEW_SIZE * (point.at - now)) / SPAN_MS;
    const y = VIEW_SIZE - (VIEW_SIZE * point.value) / top;
    const isJoined = !dots && previous && point.at - previous.at < LONGEST_GAP_MS;
    // "h0" is a line of no length. Its round ends show a point that is joined to no other.
    path += `${isJoined ? "L" : "M"}${x},${y}h0`;
    previous = point;
  }
  return path;
}

/** A chart of some values over the last minutes, with a legend and a note. It owns its samples and its elements. */
export class Chart {
  #samples = [];
  #series;
  #format;
  #leastTop;
  #unit;
  #paths;
  #topTick = element("span", "");
  #middleTick = element("span", "");
  #legend = element("ul", "legend");
  #note = element("p", "note");

  /**
   * Adds an empty chart to a card.
   *
   * Each of `series` has a `label` and a `colour`, and `dots` if no line is to join its values. With `isOptional`,
   * it is in the legend only while it has values. `format` turns a value into text. The axis reaches at least to
   * `leastTop`, and ends at a number that is round in powers of `unit`.
   */
  constructor(card, { series, format, leastTop = 2, unit = 1000 }) {
    this.#series = series;
    this.#format = format;
    this.#leastTop = leastTop;
    this.#unit = unit;
    this.#paths = series.map(({ colour, dots }) => {
      const path = svgElement("path");
      path.style.stroke = cssColour(colour);
      path.style.strokeWidth = dots ? DOT_WIDTH_PX : LINE_WIDTH_PX;
      return path;
    });

    const svg = svgElement("svg");
    svg.setAttribute("viewBox", `0 0 ${VIEW_SIZE} ${VIEW_SIZE}`);
    svg.setAttribute("preserveAspectRatio", "none");
    svg.append(...this.#paths);
    const plot = element("div", "chart", this.#topTick, this.#middleTick, svg);
    const times = element("p", "times", element("span", "", `${SPAN_MINUTES} min ago`), element("span", "", "now"));
    card.append(plot, times, this.#legend, this.#note);
  }

  /** Adds a value for each series, at a time in ms. A value that is not a finite number was not measured then. */
  add(at, values, note = "") {
    this.#samples = this.#samples.filter((sample) => sample.at >= at - SPAN_MS);
    this.#samples.push({ at, values });
    this.#note.textContent = note;
    this.#draw(at);
  }

  #draw(now) {
    const measured = this.#samples.flatMap((sample) => sample.values).filter(Number.isFinite);
    const top = roundUp(Math.max(this.#leastTop, ...measured), this.#unit);
    this.#topTick.textContent = this.#format(top);
    this.#middleTick.textContent = this.#format(top / 2);

    this.#legend.replaceChildren();
    for (const [index, { label, colour, dots, isOptional }] of this.#series.entries()) {
      const points = this.#pointsOf(index);
      this.#paths[index].setAttribute("d", pathThrough(points, { now, top, dots }));
      if (isOptional && points.length === 0) continue;
      const latest = points.length > 0 ? this.#format(points.at(-1).value) : "";
      this.#legend.append(legendItem(colour, label, latest));
    }
  }

  /** Returns the measured values of one series, each with its time. */
  #pointsOf(index) {
    const points = this.#samples.map(({ at, values }) => ({ at, value: values[index] }));
    return points.filter((point) => Number.isFinite(point.value));
  }
}
