// A stacked chart of memory over time, with its highest point marked and a readout for pointer and keys.

import { el, patch, svg } from "./dom.js";
import { bytes, clock, clockAndZone } from "./format.js";
import { pointAt } from "./history.js";
import { columnAt, layerLabel, readout } from "./readout.js";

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
  const gaps = totals.map((size) => (size === null ? ceiling : 0));
  const frame = {
    viewBox: `0 0 ${totals.length} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const layers = stack.map(({ look, tops }) =>
    svg("path", { class: `area ${look}`, d: outline(tops, ceiling) }),
  );
  return [
    svg("svg", { ...frame, class: "gap" }, svg("path", { class: "area", d: outline(gaps, ceiling) })),
    svg("svg", frame, layers.reverse(), svg("path", { class: "edge", d: outline(totals, ceiling) })),
  ];
}

export class Timeline {
  element = el("figure", {
    class: "timeline",
    tabindex: 0,
    "aria-label": "Memory over time. The arrow keys read its figures.",
  });
  #chart = null;
  #columns = [];
  #totals = [];
  #chosen = null; // A second, not a place, so that the readout stays on a peak as time moves on.

  constructor() {
    const on = (type, react) => this.element.addEventListener(type, react);
    const follow = (event) => {
      const box = event.target.closest(".plot")?.getBoundingClientRect();
      this.#choose(box && columnAt(event.clientX, box, this.#totals));
    };
    on("pointermove", follow);
    on("pointerdown", follow);
    on("pointerleave", (event) => event.pointerType !== "touch" && this.#choose(null));
    on("focus", () => this.#chosen === null && this.#choose(this.#peakColumn()));
    on("blur", () => this.#choose(null));
    on("keydown", (event) => this.#onKey(event));
  }

  #onKey(event) {
    const [x, last] = [this.#chosenColumn() ?? this.#peakColumn(), this.#columns.length - 1];
    const [ArrowLeft, ArrowRight] = [Math.max(x - 1, 0), Math.min(x + 1, last)];
    const targets = { ArrowLeft, ArrowRight, Home: 0, End: last, Escape: null };
    if (event.altKey || !(event.key in targets)) return;
    event.preventDefault();
    this.#choose(targets[event.key]);
  }

  #choose(x) {
    this.#chosen = this.#columns[x] ?? null;
    const shown = this.element.querySelector(".readout");
    if (shown) patch(shown, this.#readout());
  }

  #chosenColumn() {
    if (this.#chosen === null || this.#chosen < this.#chart.first) return null;
    return Math.max(
      this.#columns.findLastIndex((second) => second <= this.#chosen),
      0,
    );
  }

  #peakColumn() {
    return this.#totals.lastIndexOf(Math.max(...this.#totals));
  }

  /** `chart` has `layers`, `total` and `totalName`, the seconds `first` and `last`, and perhaps a `capacity`. */
  draw(chart) {
    this.#chart = chart;
    const columns = (this.#columns = chart.total ? columnsOf(chart) : []);
    const totals = (this.#totals = columns.map((second) => pointAt(chart.total, second)));
    if (totals.every((size) => size === null)) {
      return patch(this.element, el("p", { class: "empty" }, "No figures for this time."));
    }
    const peak = Math.max(...totals);
    const ceiling = chart.capacity ?? Math.max(Math.ceil(peak * HEADROOM), LOWEST_CEILING);
    const peakAt = (this.#peakColumn() + 0.5) / columns.length;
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
        ticks(clock(chart.first), clock((chart.first + chart.last) / 2), clockAndZone(chart.last)),
      ),
      el(
        "figcaption",
        {},
        stack.map((layer) => el("span", { title: layer.title }, layerLabel(layer))),
        totals.includes(null) && el("span", {}, el("i", { class: "swatch gap" }), "no figures"),
      ),
    );
  }

  #readout() {
    const x = this.#chosenColumn();
    return x === null ? [] : readout(this.#chart, this.#columns, x);
  }
}
