// The table of processes and pools, which can be sorted and filtered.

import { el, onPress, patch } from "./dom.js";
import { UNKNOWN, bytes, dotted, ownerAndUser, percent, shortUuid } from "./format.js";

const FIRST_ROWS = 50;
const COLUMNS = [
  { key: "name", title: "Process", isText: true },
  { key: "pid", title: "PID" },
  { key: "owner", title: "Owner", isText: true },
  { key: "gpu", title: "GPU" },
  {
    key: "memory_bytes",
    title: "Memory",
    format: bytes,
    meaning: "By the driver. For a pool: what it has reserved",
  },
  { key: "live_bytes", title: "Live", format: bytes, meaning: "In use in pools" },
  { key: "cached_bytes", title: "Cached", format: bytes, meaning: "Held by pools, but not in use" },
  {
    key: "outside_bytes",
    title: "Outside pools",
    format: bytes,
    meaning: "The CUDA context, libraries and the like",
  },
  {
    key: "peak_bytes",
    title: "Peak",
    format: bytes,
    meaning: "In the peak window. For a pool: of its live memory",
  },
  { key: "utilization_ratio", title: "Busy", format: percent },
  { key: "host_rss_bytes", title: "Host RSS", format: bytes },
];
const collator = new Intl.Collator(undefined, { numeric: true });

/** What is not known comes last, whichever the direction. */
function comparing({ key, isText }, direction) {
  return ({ [key]: a }, { [key]: b }) => {
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return direction * (isText ? collator.compare(a, b) : a - b);
  };
}

function matches(row, word) {
  const place = word.match(/^gpu\s*(\d+(?::\d+)?)$/)?.[1];
  if (place) return place === row.place || place === String(row.gpu);
  const pools = row.pools.map((pool) => pool.name);
  const text = [row.name, row.detail, row.owner, row.pid, ...row.clients, ...pools].join(" ").toLowerCase();
  const isUuid = /^(gpu|mig)-/.test(word) && row.uuid?.toLowerCase().startsWith(word);
  return isUuid || word === row.place || text.includes(word);
}

function cell(row, { key, isText, format = (value) => value ?? UNKNOWN }) {
  if (key === "gpu") return el("td", { title: row.uuid }, row.place ?? shortUuid(row.uuid ?? UNKNOWN));
  if (key !== "name") return el("td", { class: isText && "text" }, format(row[key]));
  const detail = row.detail && el("small", { class: "muted" }, ` ${row.detail}`);
  return el("td", { class: "text", "data-more": dotted(row.pid, row.owner) }, format(row.name), detail);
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
    row.problems.map((problem) =>
      el("tr", { class: "problem warn" }, el("td", { colspan: COLUMNS.length }, `Reports a problem: ${problem}`)),
    ),
  );
}

export class ProcessTable {
  #rows = [];
  #sorted = COLUMNS.find(({ key }) => key === "memory_bytes");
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
    this.#rows = snapshot.rows.map((row) => ({ ...row, owner: ownerAndUser(row.owner) }));
    this.#isComplete = snapshot.nvml_up && !snapshot.gpus.some((gpu) => gpu.note);
    this.#draw();
  }

  #matching() {
    // "gpu 1" is one word, or the 1 would match any PID that has it.
    const words = this.filter.value.toLowerCase().match(/gpu\s*\d+(?::\d+)?(?!\S)|\S+/g) ?? [];
    return this.#rows.filter((row) => words.every((word) => matches(row, word)));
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
