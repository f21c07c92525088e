// The running jobs and those that ended last, each a link to its own view.

import { jobLink } from "./address.js";
import { get } from "./api.js";
import { el, onChoice, patch } from "./dom.js";
import { UNKNOWN, bytes, duration, hours, ownerAndUser, percent, shortDayAndClock } from "./format.js";
import { secondsOf, stateChip, stateOf, titleOf } from "./job-labels.js";
import { search } from "./search.js";
import { SortableTable } from "./table.js";

const MOST = 200;
const FIRST_ROWS = 10;
const FAR_FUTURE = 1e12;

const COLUMNS = [
  {
    key: "name",
    title: "Job",
    isText: true,
    value: titleOf,
    show: (job) => el("a", { href: jobLink(job.id) }, titleOf(job)),
    more: (job) => ownerAndUser(job.owner),
  },
  { key: "owner", title: "Owner", isText: true, folds: true, value: (job) => ownerAndUser(job.owner) },
  { key: "state", title: "State", isText: true, value: (job) => stateOf(job).name, show: stateChip },
  { key: "peak_gpu_bytes", title: "GPU peak", format: bytes, meaning: "The most on all its GPUs at once" },
  { key: "gpus", title: "GPUs", format: String, value: (job) => job.gpus.length },
  { key: "mean_utilization_ratio", title: "Busy", format: percent, meaning: "The mean over its GPUs" },
  { key: "peak_host_bytes", title: "Host peak", format: bytes },
  { key: "gpu_hours", title: "GPU-hours", format: hours },
  { key: "incidents", title: "Incidents", format: String, value: (job) => job.incidents.length },
  { key: "seconds", title: "Time", format: duration },
  {
    key: "ended_at",
    title: "Ended",
    value: (job) => job.ended_at ?? FAR_FUTURE + job.started_at,
    format: (time) => (time < FAR_FUTURE ? shortDayAndClock(time) : UNKNOWN),
  },
];

const describe = (job) => ({
  texts: [job.id, job.name, ownerAndUser(job.owner), job.owner.container, stateOf(job).name],
  places: job.gpus,
});

export class JobList {
  #table = new SortableTable({
    columns: COLUMNS,
    sortBy: "ended_at",
    keyOf: (job) => job.id,
    firstRows: FIRST_ROWS,
  });
  #note = el("p", { class: "note" });
  #searchBox;
  #query = {};
  #jobs = [];
  #isCut = false;

  constructor(element, searchBox, states, onOthersWanted) {
    this.#searchBox = searchBox;
    element.append(this.#table.element, this.#note);
    searchBox.addEventListener("input", () => {
      this.#draw();
      if (this.#isCut) onOthersWanted();
    });
    onChoice(states, (running) => {
      this.#query = running ? { running } : {};
      onOthersWanted();
    });
  }

  async update(now) {
    const fetchJobs = (filter) => get("jobs", { ...this.#query, ...filter, limit: MOST });
    const jobs = await fetchJobs({});
    const text = this.#searchBox.value.trim();
    this.#isCut = jobs.length === MOST;
    if (this.#isCut && text)
      jobs.push(...(await Promise.all([{ job: text }, { user: text }].map(fetchJobs))).flat());
    const byId = new Map(jobs.map((job) => [job.id, { ...job, seconds: secondsOf(job, now) }]));
    this.#jobs = [...byId.values()];
    this.#draw();
  }

  #draw() {
    const isNarrowed = this.#jobs.length || this.#query.running;
    const jobs = search(this.#jobs, this.#searchBox.value, describe);
    this.#table.show(jobs, isNarrowed ? "No job matches." : "No job is on record.");
    const note = `These are the latest ${MOST}. A Slurm job's number, a pod's name or a user finds older ones.`;
    patch(this.#note, this.#isCut && note);
  }
}
