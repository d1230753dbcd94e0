// The map of where each expert is, with a row for each layer and a column for each expert.

import { legendItem } from "./charts.js";
import { $, count } from "./common.js";

// /stats gives each expert a digit, which is an index into this list. A key names a count there, and a colour here.
const PLACES = [
  { key: "drive", label: "Drive or file cache" },
  { key: "ram", label: "RAM" },
  { key: "locked", label: "Locked RAM" },
  { key: "vram", label: "VRAM" },
];
const ARRIVED = { key: "arrived", label: "Just entered VRAM" };

const WANTED_HEIGHT_PX = 245;
const LEAST_ROW_HEIGHT_PX = 4;
const MOST_ROW_HEIGHT_PX = 22;
const NARROW_CELL_GAPS = 8; // Cells that are no wider than this many gaps touch, or the gaps would pale the map.

/** The card of the map. It owns the card's canvas, legend and note, and remembers the places that it drew last. */
export class ExpertMap {
  #canvas;
  #legend;
  #note;
  #places = ""; // a digit for each expert, layer by layer
  #experts = 0; // in each layer
  #layers = 0;
  #rows = 0; // one more than the layers, if there is a draft layer

  constructor(card) {
    this.#canvas = $("canvas", card);
    this.#legend = $(".legend", card);
    this.#note = $(".note", card);
    for (const type of ["pointermove", "pointerdown"]) {
      this.#canvas.addEventListener(type, (event) => this.#nameExpertAt(event));
    }
  }

  /** Says how to use the map, until the user points at an expert. */
  showHint() {
    this.#note.textContent = "A row for each layer. Point at an expert to name it.";
  }

  /** Shows the reason why there is no map, in its place. */
  hide(reason) {
    this.#canvas.hidden = true;
    this.#legend.replaceChildren();
    this.#note.textContent = reason;
  }

  /** Draws the experts of a body of /stats. Those that have entered VRAM since the last call stand out. */
  show({ cache, experts, layers }) {
    const earlierPlaces = this.#places;
    this.#places = cache.places;
    this.#experts = experts;
    this.#layers = layers;
    this.#rows = Math.ceil(cache.places.length / experts);
    this.#canvas.hidden = false;
    this.#paint(this.#cellKeys(earlierPlaces));

    const fastestFirst = PLACES.filter(({ key }) => cache.counts[key]).reverse();
    const items = fastestFirst.map(({ key, label }) => legendItem(key, label, count(cache.counts[key])));
    this.#legend.replaceChildren(...items, legendItem(ARRIVED.key, ARRIVED.label));
  }

  /** Returns the key of each expert's colour. */
  #cellKeys(earlierPlaces) {
    return Array.from(this.#places, (digit, index) => {
      const { key } = PLACES[digit];
      const hasMoved = earlierPlaces !== "" && earlierPlaces[index] !== digit;
      return key === "vram" && hasMoved ? ARRIVED.key : key;
    });
  }

  /** Resizes the canvas, and returns a cell's size. Cells are whole pixels, and the browser scales them down to fit. */
  #layOut() {
    const canvas = this.#canvas;
    const wantedRowHeight = Math.floor(WANTED_HEIGHT_PX / this.#rows);
    const rowHeight = Math.max(LEAST_ROW_HEIGHT_PX, Math.min(MOST_ROW_HEIGHT_PX, wantedRowHeight));
    const width = Math.ceil((canvas.clientWidth * devicePixelRatio) / this.#experts);
    const height = Math.ceil(rowHeight * devicePixelRatio);
    canvas.width = width * this.#experts;
    canvas.height = height * this.#rows;
    canvas.style.height = `${rowHeight * this.#rows}px`;
    return { width, height };
  }

  #paint(cellKeys) {
    const { width, height } = this.#layOut();
    const rowGap = Math.ceil(devicePixelRatio);
    const columnGap = width > NARROW_CELL_GAPS * rowGap ? rowGap : 0;
    const context = this.#canvas.getContext("2d");
    const style = getComputedStyle(this.#canvas);
    // Setting the colour is slow, and there are tens of thousands of cells. So they are painted a colour at a time.
    for (const { key } of [...PLACES, ARRIVED]) {
      context.fillStyle = style.getPropertyValue(`--${key}`);
      cellKeys.forEach((cellKey, index) => {
        if (cellKey !== key) return;
        const column = index % this.#experts;
        const row = Math.floor(index / this.#experts);
        context.fillRect(column * width, row * height, width - columnGap, height - rowGap);
      });
    }
  }

  #nameExpertAt({ offsetX, offsetY }) {
    const expert = Math.floor((offsetX / this.#canvas.clientWidth) * this.#experts);
    const row = Math.floor((offsetY / this.#canvas.clientHeight) * this.#rows);
    if (expert < 0 || expert >= this.#experts) return;
    const place = PLACES[this.#places[row * this.#experts + expert]];
    if (!place) return;
    const layer = row < this.#layers ? `Layer ${row}` : "Draft layer";
    this.#note.textContent = `${layer}, expert ${expert}: ${place.label}`;
  }
}
