// One incident: its verdict, the minute before it, and who held what.

import { Refusal, get } from "./api.js";
import { el } from "./dom.js";
import { UNKNOWN, bytes, dayAndClock, ownerName, poolName } from "./format.js";
import { endOf, merged } from "./history.js";
import { incidentChips } from "./incident-labels.js";
import { stackOf } from "./stack.js";
import { Timeline } from "./timeline.js";

const LOOKBACK_SECONDS = 60;

const section = (title, content) => el("section", {}, el("header", {}, el("h2", {}, title)), content);

/** A client that gave no PID is known by its name. */
const isSubject = (incident, { pid, name }) =>
  incident.pid ? pid === incident.pid : name && name === incident.name;

function summary(incident) {
  const facts = {
    Time: dayAndClock(incident.time),
    "Last time": incident.count > 1 && dayAndClock(incident.last_time),
    Requested: bytes(incident.requested_bytes),
    Free: bytes(incident.free_bytes),
    Used: `${bytes(incident.used_bytes)} of ${bytes(incident.capacity_bytes)}`,
    GPU: incident.uuid ?? UNKNOWN,
  };
  return el(
    "article",
    { class: "card incident" },
    el(
      "header",
      {},
      incidentChips(incident),
      el("code", { class: "muted aside" }, `gpumemd incidents ${incident.id}`),
    ),
    el("h1", {}, incident.verdict),
    el(
      "dl",
      { class: "facts" },
      Object.entries(facts).map(
        ([name, fact]) => fact && el("div", {}, el("dt", {}, name), el("dd", {}, fact)),
      ),
    ),
  );
}

function chartCard(chart) {
  const timeline = new Timeline();
  timeline.draw(chart);
  return el("div", { class: "card" }, timeline.element);
}

/** The GPU, and then each pool of the job that failed, where fragmentation shows. */
function timelines(incident) {
  const allSeries = merged(incident.timeline);
  const last = allSeries.length ? Math.max(...allSeries.map(endOf)) - 1 : Math.floor(incident.time);
  const span = { first: last - LOOKBACK_SECONDS, last };
  const stack = stackOf(allSeries, [incident.pid, incident.culprit_pid]);
  const ofSubject = (kind) =>
    allSeries.filter((series) => series.kind === kind && isSubject(incident, series));

  function poolSection(reserved) {
    const used = ofSubject("pool_used").find(
      (each) => each.pool === reserved.pool && each.client_id === reserved.client_id,
    );
    const cached = reserved.bytes.map((size, i) => (size === null ? null : size - used.bytes[i]));
    const layers = [
      { series: used, look: "live", name: "live" },
      { series: { start: reserved.start, bytes: cached }, look: "cached", name: "cached" },
    ];
    const title = `Pool ${poolName(reserved.pool, reserved.within)} of ${reserved.name}`;
    return section(title, chartCard({ layers, total: reserved, totalName: "reserved", ...span }));
  }

  return [
    section("The minute before", chartCard({ ...stack, ...span, capacity: incident.capacity_bytes })),
    el("div", { class: "pools" }, ofSubject("pool_reserved").map(poolSection)),
  ];
}

function holderRow(incident, holder) {
  const { pool_used_bytes: live, pool_reserved_bytes: reserved } = holder;
  const role = isSubject(incident, holder)
    ? el("span", { class: "chip bad" }, incident.inferred ? "ended" : "failed")
    : holder.pid && holder.pid === incident.culprit_pid && el("span", { class: "chip warn" }, "culprit");
  const sizes = [
    holder.memory_bytes,
    holder.growth_bytes,
    live,
    reserved === undefined ? undefined : reserved - live,
  ];
  return el(
    "tr",
    { class: "process" },
    el(
      "td",
      { class: "text" },
      el("bdi", {}, holder.name ?? (holder.pid ? UNKNOWN : "unattributed")),
      " ",
      role,
    ),
    el("td", {}, holder.pid ?? UNKNOWN),
    el("td", { class: "text" }, ownerName(holder.owner) ?? UNKNOWN),
    sizes.map((size) => el("td", {}, bytes(size))),
  );
}

function holders(incident) {
  const heading = (title) =>
    el("th", { scope: "col", class: ["Process", "Owner"].includes(title) && "text" }, title);
  const table = el(
    "table",
    {},
    el(
      "thead",
      {},
      el("tr", {}, ["Process", "PID", "Owner", "Memory", "Grew by", "Live", "Cached"].map(heading)),
    ),
    incident.holders.map((holder) => el("tbody", {}, holderRow(incident, holder))),
  );
  return section("On the GPU at that moment", el("div", { class: "card flush scroller" }, table));
}

export class IncidentView {
  #shown = null;

  constructor(element) {
    this.element = element;
  }

  /** Only its count can change, so it is drawn again only then. */
  async update(id) {
    if (this.#shown?.id !== id) this.#draw(null, []);
    try {
      const incident = await get(`incidents/${id}`);
      if (incident.count === this.#shown?.count) return;
      const parts = [
        summary(incident),
        timelines(incident),
        incident.holders.length > 0 && holders(incident),
      ];
      this.#draw({ id, count: incident.count }, parts);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (!this.#shown)
        this.#draw(null, el("p", { class: "card empty" }, `Cannot show it: ${error.message}.`));
    }
  }

  #draw(shown, parts) {
    this.#shown = shown;
    this.element.replaceChildren(
      el("div", {}, el("a", { class: "back", href: "#" }, "← All GPUs and incidents"), parts),
    );
  }
}
