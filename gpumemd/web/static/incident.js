// One incident: its verdict, the minute before it, and who held what.

import { Unavailable, get } from "./api.js";
import { el, onPress } from "./dom.js";
import { explanationCard } from "./explanation.js";
import { UNKNOWN, bytes, capitalized, dayAndClock, poolName } from "./format.js";
import { endOf, merged } from "./history.js";
import { HolderTable } from "./holders.js";
import { adviceOf, incidentChips, wordingOf } from "./incident-labels.js";
import { stackOf } from "./stack.js";
import { Timeline } from "./timeline.js";

const LOOKBACK_SECONDS = 60;
const SECONDS_TO_TYPE_A_TOKEN = 300;

const section = (title, content) => el("section", {}, el("header", {}, el("h2", {}, title)), content);

/** Whether a series is of the process that failed. A client that gave no PID is known by its name. */
const isSubject = (incident, { pid, name }) =>
  incident.pid ? pid === incident.pid : name && name === incident.name;

function summary(incident) {
  const facts = {
    Time: dayAndClock(incident.time),
    "Last time": incident.count > 1 && dayAndClock(incident.last_time),
    Outcome: capitalized(wordingOf(incident).outcome),
    Requested: bytes(incident.requested_bytes),
    Free: bytes(incident.free_bytes),
    Used: `${bytes(incident.used_bytes)} of ${bytes(incident.capacity_bytes)}`,
    GPU: incident.uuid ?? UNKNOWN,
    "MIG instance": incident.mig_uuid,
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
    adviceOf(incident),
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
  const allSeries = merged(incident.timeline ?? []);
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

export class IncidentView {
  #holders = new HolderTable();
  #shown = null;
  #hasToken = false;
  #refusal = null;

  constructor(element) {
    this.element = element;
    onPress(element, ".unlock", () => this.#askForToken(this.#shown.id));
  }

  /** The daemon's refusal makes the browser ask for it. */
  async #askForToken(id) {
    try {
      await get(`incidents/${id}`, { private: true }, SECONDS_TO_TYPE_A_TOKEN);
      this.#hasToken = true;
    } catch (error) {
      if (error.status !== 401) this.#refusal = error.message;
    }
  }

  /** Drawn again only when it changes, as its count and its outcome can. */
  async update(id) {
    if (this.#shown?.id !== id) this.#draw(null, []);
    try {
      const incident = await get(`incidents/${id}`, { rows: true, private: this.#hasToken });
      const content = JSON.stringify([incident, this.#refusal]);
      if (content === this.#shown?.content) return;
      const parts = [
        summary(incident),
        incident.passage && section("In the job's memory", explanationCard(incident, this.#refusal)),
        timelines(incident),
        incident.holders?.length > 0 && section("On the GPU at that moment", this.#holders.of(incident)),
      ];
      this.#draw({ id, content }, parts);
    } catch (error) {
      if (error.status === 401) this.#hasToken = false;
      if (error instanceof Unavailable && !this.#shown)
        this.#draw(null, el("p", { class: "card empty" }, `Cannot show it: ${error.message}.`));
      if (error.status !== 404) throw error;
    }
  }

  #draw(shown, parts) {
    this.#shown = shown;
    this.element.replaceChildren(
      el("div", {}, el("a", { class: "back", href: "#" }, "← All GPUs and incidents"), parts),
    );
  }
}
