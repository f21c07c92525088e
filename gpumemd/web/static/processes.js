// The table of processes and pools.

import { jobLink } from "./address.js";
import { el } from "./dom.js";
import { UNKNOWN, bytes, dotted, duration, ownerAndUser, percent, shortUuid } from "./format.js";
import { search } from "./search.js";
import { SortableTable, cell } from "./table.js";

function name(row) {
  const text = row.name ?? UNKNOWN;
  return [
    row.job_id ? el("a", { href: jobLink(row.job_id), title: "Show its job" }, text) : text,
    row.detail && el("small", { class: "muted" }, ` ${row.detail}`),
  ];
}

function growth({ growth_bytes_per_minute: rate, seconds_until_full: seconds }) {
  if (!rate) return el("span", { class: "muted" }, rate === 0 ? "none" : UNKNOWN);
  const full = seconds !== undefined && el("small", {}, `full in ${duration(seconds)}`);
  return el("span", { class: "toned warn" }, `+${bytes(rate)}/min`, full);
}

function idle({ idle_seconds: seconds, long_idle: isLong }) {
  return el("span", { class: isLong ? "toned warn" : !seconds && "muted" }, duration(seconds));
}

const size = (key, title, meaning) => ({ key, title, meaning, format: bytes });
const COLUMNS = [
  {
    key: "name",
    title: "Process",
    isText: true,
    show: name,
    more: (row) => dotted(row.pid, ownerAndUser(row.owner)),
  },
  { key: "pid", title: "PID", folds: true },
  { key: "owner", title: "Owner", isText: true, folds: true, value: (row) => ownerAndUser(row.owner) },
  {
    key: "place",
    title: "GPU",
    show: (row) => el("span", { title: row.uuid }, row.place ?? shortUuid(row.uuid ?? UNKNOWN)),
  },
  size("memory_bytes", "Memory", "By the driver. For a pool: what it has reserved"),
  size("live_bytes", "Live", "In use in pools"),
  size("cached_bytes", "Cached", "Held by pools, but not in use"),
  size("outside_bytes", "Outside", "Outside pools: the CUDA context, libraries and the like"),
  size("peak_bytes", "Peak", "In the peak window. For a pool: of its live memory"),
  { ...size("growth_bytes_per_minute", "Growth", "Steady growth, and when it fills the GPU"), show: growth },
  { key: "utilization_ratio", title: "Busy", format: percent },
  { key: "idle_seconds", title: "Idle", format: duration, show: idle, meaning: "Time since its last kernel" },
  size("host_rss_bytes", "Host RSS"),
];

function poolsAndProblems({ pools, problems }) {
  const poolCell = (pool, column) =>
    column.key in pool ? cell(pool, column) : el("td", { class: column.folds && "folds" });
  const problemCell = (text) => el("td", { colspan: COLUMNS.length }, `Reports a problem: ${text}`);
  return [
    pools.map((pool) =>
      el(
        "tr",
        { class: "pool" },
        COLUMNS.map((column) => poolCell(pool, column)),
      ),
    ),
    problems.map((text) => el("tr", { class: "problem warn" }, problemCell(text))),
  ];
}

function describe(row) {
  const pools = row.pools.map((pool) => pool.name);
  const owner = [ownerAndUser(row.owner), row.owner.container];
  return { texts: [row.name, row.detail, ...owner, row.pid, ...row.clients, ...pools], places: [row] };
}

export class ProcessTable {
  #table = new SortableTable({
    columns: COLUMNS,
    sortBy: "memory_bytes",
    keyOf: (row) => [row.pid, row.uuid, row.name].join(" "),
    below: poolsAndProblems,
  });
  #searchBox;
  #snapshot;

  constructor(element, searchBox) {
    this.#searchBox = searchBox;
    element.append(this.#table.element);
    searchBox.addEventListener("input", () => this.show(this.#snapshot));
  }

  show(snapshot) {
    this.#snapshot = snapshot;
    const isComplete = snapshot.nvml_up && !snapshot.gpus.some((gpu) => gpu.note);
    const none = isComplete ? "No process is on a GPU." : "No process is known.";
    const rows = search(snapshot.rows, this.#searchBox.value, describe);
    this.#table.show(rows, snapshot.rows.length ? "No process matches." : none);
  }
}
