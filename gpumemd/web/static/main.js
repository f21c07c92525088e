// Connects the parts of the page to the daemon, and to the address bar.

import { Unavailable, get, repeat } from "./api.js";
import { onPress } from "./dom.js";
import { GpuCards } from "./gpus.js";
import { History } from "./history.js";
import { IncidentView } from "./incident.js";
import { linkedIncident } from "./incident-labels.js";
import { IncidentList } from "./incident-list.js";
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
const recent = new History();

const failures = {};

let snapshot = null;
let placeLeft = null; // Where the reader was in the overview, while an incident is shown.
let isArriving = true;
let span = Number(byId("spans").querySelector("[aria-pressed=true]").value);

function route() {
  byId("incident").hidden = !linkedIncident();
  byId("overview").hidden = !snapshot || Boolean(linkedIncident());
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
  if (isFirst) hurryHistory();
}

async function updateHistory() {
  if (byId("overview").hidden) return;
  try {
    await recent.update(span, snapshot.interval_seconds);
    cards.showHistory(recent.series, span, snapshot.time);
  } finally {
    if (isArriving) scrollToTarget(); // Only now does the overview have its height.
    isArriving = false;
  }
}

function updateIncidents() {
  const id = linkedIncident();
  return id ? incidentView.update(id) : incidentList.update();
}

/** The browser has tried this too, but before the target was shown. */
function scrollToTarget() {
  byId(linkedIncident() ? "incident" : location.hash.slice(1))?.scrollIntoView();
}

route();
repeat(1, reporting("snapshot", updateSnapshot));
const hurryHistory = repeat(1, reporting("timelines", updateHistory));
const hurryIncidents = repeat(2, reporting("incidents", updateIncidents));

onPress(byId("spans"), "button", (value) => {
  span = Number(value);
  for (const button of byId("spans").children) button.setAttribute("aria-pressed", button.value === value);
  hurryHistory();
});

addEventListener("hashchange", ({ oldURL }) => {
  if (linkedIncident() && !byId("overview").hidden)
    placeLeft = { hash: new URL(oldURL).hash, top: scrollY, focused: document.activeElement };
  route();
  if (placeLeft && ["", placeLeft.hash].includes(location.hash)) {
    placeLeft.focused.focus({ preventScroll: true });
    scrollTo({ top: placeLeft.top, behavior: "instant" });
  } else {
    scrollToTarget();
  }
  if (!linkedIncident()) placeLeft = null;
  hurryHistory();
  hurryIncidents();
});
