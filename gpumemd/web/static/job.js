// One job: what it needed of each GPU and of the host, its incidents and its processes.

import { Unavailable, get } from "./api.js";
import { el, patch } from "./dom.js";
import { UNKNOWN, bytes, dayAndClock, duration, hours, ownerAndUser, percent, shortUuid } from "./format.js";
import { incidentEntry } from "./incident-list.js";
import { secondsOf, stateChip, titleOf } from "./job-labels.js";
import { partsBar } from "./ledger.js";
import { SortableTable } from "./table.js";
import { HOST_MEASURES } from "./wording.js";

const INCIDENT_LAG_SECONDS = 60; // A kill can be noticed after the job's end.

/** Its peak against the capacity. What it did not need of that peak was cached. */
function needBar({
  peak_live_bytes: live = 0,
  needed_bytes: needed = 0,
  peak_bytes: peak,
  capacity_bytes: scale,
}) {
  const sizes = { live, other: needed - live, cached: peak - needed };
  return (
    scale &&
    partsBar(
      Object.entries(sizes).map(([name, size]) => ({ name, size })),
      scale,
    )
  );
}

function gpuName({ gpu, uuid, mig_uuid: mig, used }) {
  return [
    el(
      "span",
      { title: mig ?? uuid },
      `GPU ${gpu} `,
      mig && el("small", { class: "muted" }, `${shortUuid(mig)} `),
    ),
    used === false && el("span", { class: "chip warn" }, "never used"),
  ];
}

function processState({ running, exit_status: status }) {
  if (running) return "running";
  return status === undefined ? "ended" : `exit status ${status}`;
}

const GPU_COLUMNS = [
  { key: "gpu", title: "GPU", show: gpuName },
  {
    key: "share",
    title: "Peak against capacity",
    isText: true,
    folds: true,
    format: percent,
    value: (gpu) => gpu.peak_bytes / gpu.capacity_bytes || undefined,
    show: needBar,
  },
  {
    key: "needed_bytes",
    title: "Needed",
    format: bytes,
    meaning: "Its live peak and what lay outside its pools",
  },
  { key: "peak_live_bytes", title: "Live peak", format: bytes },
  { key: "peak_bytes", title: "Peak", format: bytes, meaning: "By the driver, with what its pools cached" },
  { key: "capacity_bytes", title: "Capacity", format: bytes },
  { key: "mean_utilization_ratio", title: "Busy", format: percent },
  { key: "idle_seconds", title: "Idle", format: duration, meaning: "In all, with no kernel on this GPU" },
];
const PROCESS_COLUMNS = [
  { key: "name", title: "Process", isText: true },
  { key: "pid", title: "PID" },
  { key: "rank", title: "Rank" },
  { key: "peak_gpu_bytes", title: "GPU peak", format: bytes },
  { key: "state", title: "State", value: processState },
];

function figures(job, now) {
  const limit = job.host_limit_bytes && `of a limit of ${bytes(job.host_limit_bytes)}`;
  const figure = (name, value, remark, title) =>
    el("div", { title }, el("dt", {}, name), el("dd", {}, el("strong", {}, value), el("small", {}, remark)));
  return el(
    "dl",
    { class: "figures" },
    figure(
      "GPU peak",
      bytes(job.peak_gpu_bytes),
      job.gpus.length > 1 && `on ${job.gpus.length} GPUs at once`,
    ),
    figure("Host peak", bytes(job.peak_host_bytes), limit, HOST_MEASURES[job.host_measure]),
    figure("Busy", percent(job.mean_utilization_ratio), job.mean_utilization_ratio >= 0 && "on average"),
    figure(
      "Time",
      duration(secondsOf(job, now)),
      job.unwatched_seconds && `${duration(job.unwatched_seconds)} unwatched`,
    ),
    figure("GPU-hours", hours(job.gpu_hours), `${hours(job.gib_hours)} GiB-hours`),
  );
}

function summary(job, now) {
  const facts = {
    Owner: ownerAndUser(job.owner) ?? UNKNOWN,
    Container: job.owner.container,
    Started: dayAndClock(job.started_at),
    Ended: job.ended_at && dayAndClock(job.ended_at),
    "Exit status": job.exit_status?.toString(),
    "Processes on GPUs": String(job.process_count),
  };
  return [
    el(
      "header",
      {},
      el("h1", {}, titleOf(job)),
      stateChip(job),
      job.simulated && el("span", { class: "chip simulated" }, "Simulated"),
      el("code", { class: "muted aside" }, `gpumemd jobs ${job.id}`),
    ),
    job.summary && el("p", { class: "summary" }, job.summary),
    figures(job, now),
    el(
      "dl",
      { class: "facts" },
      Object.entries(facts).map(
        ([name, fact]) => fact && el("div", {}, el("dt", {}, name), el("dd", {}, fact)),
      ),
    ),
  ];
}

async function incidentsOf(job) {
  if (!job.incidents.length) return [];
  const until = job.ended_at && { until: job.ended_at + INCIDENT_LAG_SECONDS };
  const found = await get("incidents", { since: job.started_at, ...until });
  return found.filter(({ id }) => job.incidents.includes(id));
}

function section(title, content, aside) {
  return el("section", {}, el("header", {}, el("h2", {}, title), aside), content);
}

export class JobView {
  #gpus = new SortableTable({
    columns: GPU_COLUMNS,
    sortBy: "gpu",
    keyOf: (gpu) => `${gpu.uuid} ${gpu.mig_uuid}`,
  });
  #processes = new SortableTable({
    columns: PROCESS_COLUMNS,
    sortBy: "rank",
    keyOf: ({ pid }) => pid,
    firstRows: 16,
  });
  #summary = el("article", { class: "card job" });
  #incidents = el("div", {});
  #parts;
  #askedId = null;

  constructor(element) {
    const legend = ["live", "other", "cached"].map((name) =>
      el("span", {}, el("i", { class: `swatch ${name}` }), name),
    );
    this.#parts = el(
      "div",
      { hidden: "" },
      section("GPUs", this.#gpus.element, el("p", { class: "legend" }, legend)),
      this.#incidents,
      section("Processes", this.#processes.element),
    );
    element.append(el("a", { class: "back", href: "#" }, "← All GPUs and jobs"), this.#summary, this.#parts);
  }

  async update(id, now) {
    if (this.#askedId !== id) this.#showNote("Loading…");
    this.#askedId = id;
    try {
      const job = await get(`jobs/${id}`);
      this.#draw(job, await incidentsOf(job), now);
    } catch (error) {
      if (error instanceof Unavailable && this.#parts.hidden)
        this.#showNote(`Cannot show it: ${error.message}.`);
      if (error.status !== 404) throw error;
    }
  }

  #showNote(text) {
    this.#parts.hidden = true;
    patch(this.#summary, el("p", { class: "empty" }, text));
  }

  #draw(job, incidents, now) {
    this.#parts.hidden = false;
    patch(this.#summary, summary(job, now));
    this.#gpus.show(job.gpus, "None is on record.");
    this.#processes.show(job.processes, "It had no process on a GPU.");
    const missing = job.incidents.filter((id) => !incidents.some((each) => each.id === id));
    patch(
      this.#incidents,
      incidents.length > 0 &&
        section("Incidents", el("div", { class: "card flush" }, incidents.map(incidentEntry))),
      missing.length > 0 && el("p", { class: "note" }, `Incidents that are not shown: ${missing.join(" ")}`),
    );
  }
}
