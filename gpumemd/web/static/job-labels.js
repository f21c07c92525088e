// How jobs are labelled.

import { el } from "./dom.js";
import { capitalized, ownerName } from "./format.js";
import { JOB_STATES } from "./wording.js";

export const stateOf = ({ running, ending = "ended" }) => JOB_STATES[running ? "running" : ending];
export const stateChip = (job) =>
  el("span", { class: `chip ${stateOf(job).look}` }, capitalized(stateOf(job).name));
export const titleOf = (job) => job.name ?? ownerName(job.owner);

/** `now` is the daemon's time. */
export const secondsOf = (job, now) => Math.max((job.ended_at ?? now) - job.started_at, 0);
