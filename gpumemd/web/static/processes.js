// The table of processes and pools, which can be sorted and filtered.

import { el, onPress, patch } from "./dom.js";
import { UNKNOWN, bytes, percent } from "./format.js";
import { rowsOf } from "./rows.js";

const FIRST_ROWS = 50;
const COLUMNS = [
  { key: "name", title: "Process", isText: true },
  { key: "pid", title: "PID" },
  { key: "owner", title: "Owner", isText: true },
  { key: "gpu", title: "GPU" },
  {
    key: "memory",
    title: "Memory",
    format: bytes,
    meaning: "By the driver. For a pool: what it has reserved",
  },
  { key: "live", title: "Live", format: bytes, meaning: "In use in pools" },
  { key: "cached", title: "Cached", format: bytes, meaning: "Held by pools, but not in use" },
  {
    key: "outside",
    title: "Outside pools",
    format: bytes,
    meaning: "The CUDA context, libraries and the like",
  },
  {
    key: "peak",
    title: "Peak",
    format: bytes,
    meaning: "In the peak window. For a pool: of its live memory",
  },
  { key: "busy", title: "Busy", format: percent },
  { key: "rss", title: "Host RSS", format: bytes },
];
const collator = new Intl.Collator(undefined, { numeric: true });

/** What is not known comes last, whichever the direction. */
function comparing({ key, isText }, direction) {
  return ({ [key]: a }, { [key]: b }) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return direction * (isText ? collator.compare(a, b) : a - b);
  };
}

function cell(row, { key, isText, format = (value) => value ?? UNKNOWN }) {
  if (key === "gpu") return el("td", { title: row.uuid }, row.place);
  return el("td", isText ? { class: "text", title: row[key] } : {}, format(row[key]));
}

function rowGroup(row) {
  const poolCells = (pool) =>
    COLUMNS.map((column) => (column.key in pool ? cell(pool, column) : el("td", {})));
  return el(
    "tbody",
    {},
    el(
      "tr",
      { class: "process" },
      COLUMNS.map((column) => cell(row, column)),
    ),
    row.pools.map((pool) => el("tr", { class: "pool" }, poolCells(pool))),
  );
}

export class ProcessTable {
  #rows = [];
  #sorted = COLUMNS.find(({ key }) => key === "memory");
  #direction = -1;
  #showsAll = false;
  #isComplete = true;

  constructor(element, filter) {
    [this.element, this.filter] = [element, filter];
    filter.addEventListener("input", () => this.#draw());
    onPress(element, "th button", (key) => {
      const column = COLUMNS.find((each) => each.key === key);
      this.#direction = column === this.#sorted ? -this.#direction : column.format ? -1 : 1;
      this.#sorted = column;
      this.#draw();
    });
    onPress(element, ".more", () => {
      this.#showsAll = !this.#showsAll;
      this.#draw();
    });
  }

  show(snapshot) {
    this.#rows = rowsOf(snapshot);
    this.#isComplete = snapshot.nvml_up && !snapshot.gpus.some((gpu) => gpu.note);
    this.#draw();
  }

  #matching() {
    const words = this.filter.value.toLowerCase().split(/\s+/);
    return this.#rows.filter((row) => {
      const text = [row.name, row.owner, row.pid, ...row.pools.map((pool) => pool.name)]
        .join(" ")
        .toLowerCase();
      return words.every((word) => text.includes(word));
    });
  }

  #heading(column) {
    const order = column === this.#sorted && (this.#direction > 0 ? "ascending" : "descending");
    const button = el("button", { value: column.key, title: column.meaning }, column.title);
    return el("th", { scope: "col", class: column.isText && "text", "aria-sort": order }, button);
  }

  #draw() {
    const rows = this.#matching().sort(comparing(this.#sorted, this.#direction));
    if (!rows.length) {
      const none = this.#isComplete ? "No process is on a GPU." : "No process is known.";
      return patch(
        this.element,
        el("p", { class: "empty" }, this.#rows.length ? "No process matches." : none),
      );
    }
    const head = el(
      "thead",
      {},
      el(
        "tr",
        {},
        COLUMNS.map((column) => this.#heading(column)),
      ),
    );
    const shown = this.#showsAll ? rows : rows.slice(0, FIRST_ROWS);
    patch(
      this.element,
      el("div", { class: "scroller" }, el("table", {}, head, shown.map(rowGroup))),
      rows.length > FIRST_ROWS &&
        el(
          "button",
          { class: "more" },
          this.#showsAll ? `Show the first ${FIRST_ROWS}` : `Show all ${rows.length}`,
        ),
    );
  }
}
