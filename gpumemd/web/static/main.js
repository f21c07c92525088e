// Connects the parts of the page to the daemon, and to the address bar.

import { linkedRecord } from "./address.js";
import { Unavailable, get, repeat } from "./api.js";
import { onChoice } from "./dom.js";
import { GpuCards } from "./gpus.js";
import { History } from "./history.js";
import { IncidentView } from "./incident.js";
import { IncidentList } from "./incident-list.js";
import { JobView } from "./job.js";
import { JobList } from "./job-list.js";
import { ProcessTable } from "./processes.js";
import { showStatus } from "./status.js";

const byId = (id) => document.getElementById(id);

// Every link would inherit a token in the address. The browser remembers it without.
if (new URL(document.baseURI).password)
  location.replace(location.origin + location.pathname + location.search + location.hash);

const cards = new GpuCards(byId("gpus"));
const table = new ProcessTable(byId("processes"), byId("filter"));
const incidentList = new IncidentList(byId("incidents"), () => hurryIncidents());
const incidentView = new IncidentView(byId("incident"));
const jobList = new JobList(byId("jobs"), byId("job-filter"), byId("job-states"), () => hurryJobs());
const jobView = new JobView(byId("job"));
const recent = new History();

const failures = {};
const awaited = new Set(["timelines", "incidents", "jobs"]); // Only with them has the overview its height.

let snapshot = null;
let placeLeft = null; // Where the reader was in the overview, while an incident or a job is shown.
let span = Number(byId("spans").querySelector("[aria-pressed=true]").value);

function route() {
  for (const kind of ["incident", "job"]) byId(kind).hidden = linkedRecord()?.kind !== kind;
  byId("overview").hidden = !snapshot || Boolean(linkedRecord());
}

/** Lets the badge know whether this part of the page could be fetched. */
function reporting(part, step) {
  return async () => {
    try {
      await step();
      failures[part] = null;
    } catch (error) {
      if (!(error instanceof Unavailable)) throw error;
      failures[part] = error;
    }
    if (snapshot || failures.snapshot) showStatus(snapshot, failures);
  };
}

async function updateSnapshot() {
  const isFirst = !snapshot;
  snapshot = await get("snapshot", { rows: true });
  cards.show(snapshot);
  table.show(snapshot);
  route();
  if (isFirst) hurryAll();
}

/** A step for a part of the overview, which is fetched only while it is in view. */
async function inOverview(part, step) {
  if (byId("overview").hidden) return;
  try {
    await step();
  } finally {
    if (awaited.delete(part)) scrollToTarget();
  }
}

function updateHistory() {
  return inOverview("timelines", async () => {
    await recent.update(span, snapshot.interval_seconds);
    cards.showHistory(recent.series, span, snapshot.time);
  });
}

function updateIncidents() {
  const { kind, id } = linkedRecord() ?? {};
  return kind === "incident" ? incidentView.update(id) : inOverview("incidents", () => incidentList.update());
}

function updateJobs() {
  const { kind, id } = linkedRecord() ?? {};
  const now = snapshot?.time ?? Date.now() / 1000;
  return kind === "job" ? jobView.update(id, now) : inOverview("jobs", () => jobList.update(now));
}

function hurryAll() {
  for (const hurry of [hurryHistory, hurryIncidents, hurryJobs]) hurry();
}

/** The browser has tried this too, but before the target was shown. */
function scrollToTarget() {
  byId(linkedRecord()?.kind ?? location.hash.slice(1))?.scrollIntoView();
}

route();
repeat(1, reporting("snapshot", updateSnapshot));
const hurryHistory = repeat(1, reporting("timelines", updateHistory));
const hurryIncidents = repeat(2, reporting("incidents", updateIncidents));
const hurryJobs = repeat(2, reporting("jobs", updateJobs));

onChoice(byId("spans"), (value) => {
  span = Number(value);
  hurryHistory();
});

addEventListener("hashchange", ({ oldURL }) => {
  if (linkedRecord() && !byId("overview").hidden)
    placeLeft = { hash: new URL(oldURL).hash, top: scrollY, focused: document.activeElement };
  route();
  if (placeLeft && ["", placeLeft.hash].includes(location.hash)) {
    placeLeft.focused.focus({ preventScroll: true });
    scrollTo({ top: placeLeft.top, behavior: "instant" });
  } else {
    scrollToTarget();
  }
  if (!linkedRecord()) placeLeft = null;
  hurryAll();
});
