// A stacked chart of memory over time, with its highest point marked and a readout under the pointer.

import { el, patch, svg } from "./dom.js";
import { bytes, clock } from "./format.js";
import { pointAt } from "./history.js";

const MOST_COLUMNS = 300;
const HEIGHT = 1000;
const HEADROOM = 1.25;
const LOWEST_CEILING = 1024;

/**
 * The second that each column shows: of those that share it, the fullest. So no peak is averaged away, and the
 * layers in a column are of one moment. Columns are tied to the clock, or they would flicker as time moves on.
 */
function columnsOf({ total, first, last }) {
  const width = Math.ceil((last - first + 1) / MOST_COLUMNS);
  const columns = [];
  for (let from = first - (first % width); from <= last; from += width) {
    let fullest = Math.max(from, first);
    for (let second = fullest; second < from + width && second <= last; second++) {
      if ((pointAt(total, second) ?? -1) >= (pointAt(total, fullest) ?? -1)) fullest = second;
    }
    columns.push(fullest);
  }
  return columns;
}

/** Steps along the tops of `sizes`, down to the axis where one is null. */
function outline(sizes, ceiling) {
  let path = `M0 ${HEIGHT}`;
  let level = HEIGHT;
  sizes.forEach((size, x) => {
    const y = Math.round(HEIGHT * (1 - Math.min(size / ceiling, 1)));
    if (y !== level) path += `H${x}V${y}`;
    level = y;
  });
  return `${path}H${sizes.length}V${HEIGHT}`;
}

/** Each layer with the tops that it reaches. What they leave of the total is a last layer, if it can be seen. */
function stacked(layers, columns, totals, ceiling) {
  let tops = columns.map(() => 0);
  const stack = layers.map((layer) => {
    // Within a second, processes can peak in turn, so that their maxima add up to more than was ever used.
    tops = tops.map((top, x) => Math.min(top + pointAt(layer.series, columns[x]), totals[x] ?? Infinity));
    return { ...layer, tops };
  });
  const hasRest = totals.some((total, x) => total - tops[x] > ceiling / HEIGHT);
  return hasRest ? [...stack, { look: "unattributed", name: "unattributed", tops: totals }] : stack;
}

function areas(stack, totals, ceiling) {
  return svg(
    "svg",
    { viewBox: `0 0 ${totals.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    stack
      .map(({ look, tops }) => svg("path", { class: `area ${look}`, d: outline(tops, ceiling) }))
      .reverse(),
    svg("path", { class: "edge", d: outline(totals, ceiling) }),
  );
}

const swatch = (look) => el("i", { class: `swatch ${look}` });
const label = ({ look, name, detail }) => [
  swatch(look),
  el("bdi", {}, name),
  detail && el("small", {}, detail),
];

export class Timeline {
  element = el("figure", { class: "timeline" });
  #chart = null;
  #columns = [];
  #pointer = null; // From 0 at the plot's left edge to 1 at its right.

  constructor() {
    const follow = (event) => {
      const box = event.type !== "pointerleave" && event.target.closest(".plot")?.getBoundingClientRect();
      this.#pointer = box ? Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999) : null;
      const readout = this.element.querySelector(".readout");
      if (readout) patch(readout, this.#readout());
    };
    for (const type of ["pointermove", "pointerdown", "pointerleave"])
      this.element.addEventListener(type, follow);
  }

  /** `chart` has `layers`, `total` and `totalName`, the seconds `first` and `last`, and perhaps a `capacity`. */
  draw(chart) {
    this.#chart = chart;
    const columns = (this.#columns = chart.total ? columnsOf(chart) : []);
    const totals = columns.map((second) => pointAt(chart.total, second));
    if (totals.every((size) => size === null)) {
      return patch(this.element, el("p", { class: "empty" }, "No figures for this time."));
    }
    const peak = Math.max(...totals);
    const ceiling = chart.capacity ?? Math.max(Math.ceil(peak * HEADROOM), LOWEST_CEILING);
    const peakAt = (totals.lastIndexOf(peak) + 0.5) / columns.length;
    const stack = stacked(chart.layers, columns, totals, ceiling);
    const ticks = (...texts) => texts.map((text) => el("span", {}, text));
    patch(
      this.element,
      el("div", { class: "sizes" }, ticks(bytes(ceiling), bytes(Math.round(ceiling / 2)), "0")),
      el(
        "div",
        { class: "plot" },
        areas(stack, totals, ceiling),
        el(
          "div",
          {
            class: `summit ${peakAt > 0.5 ? "leftward" : "rightward"}`,
            style: `left: ${100 * peakAt}%; bottom: ${100 * Math.min(peak / ceiling, 1)}%`,
          },
          peak > 0 && el("span", {}, `peak ${bytes(peak)}`),
        ),
        el("div", { class: "readout" }, this.#readout()),
      ),
      el(
        "div",
        { class: "times" },
        ticks(...[chart.first, (chart.first + chart.last) / 2, chart.last].map(clock)),
      ),
      el(
        "figcaption",
        {},
        stack.map((layer) => el("span", { title: layer.title }, label(layer))),
      ),
    );
  }

  #readout() {
    if (this.#pointer === null) return [];
    const { layers, total, totalName } = this.#chart;
    const x = Math.floor(this.#pointer * this.#columns.length);
    const second = this.#columns[x];
    const row = (name, series) => el("p", {}, name, el("b", {}, bytes(pointAt(series, second))));
    const present = layers.filter(({ series }) => pointAt(series, second) !== null);
    return el(
      "div",
      { class: "cursor", style: `left: ${(100 * (x + 0.5)) / this.#columns.length}%` },
      el(
        "div",
        { class: this.#pointer > 0.5 ? "leftward" : "rightward", role: "tooltip" },
        row(`${clock(second)}, ${totalName}`, total),
        present.reverse().map((layer) => row(label(layer), layer.series)),
      ),
    );
  }
}
