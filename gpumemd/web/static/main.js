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

const cards = new GpuCards(byId("gpus"));
const table = new ProcessTable(byId("processes"), byId("filter"));
const incidentList = new IncidentList(byId("incidents"), () => hurryIncidents());
const incidentView = new IncidentView(byId("incident"));
const recent = new History();

let snapshot = null;
let span = Number(byId("spans").querySelector("[aria-pressed=true]").value);

function route() {
  byId("incident").hidden = !linkedIncident();
  byId("overview").hidden = !snapshot || Boolean(linkedIncident());
}

async function updateSnapshot() {
  const isFirst = !snapshot;
  try {
    snapshot = await get("snapshot", { rows: true });
  } catch (error) {
    if (error instanceof Unavailable) showStatus(snapshot, error);
    throw error;
  }
  showStatus(snapshot, null);
  cards.show(snapshot);
  table.show(snapshot);
  route();
  if (isFirst) hurryHistory();
}

async function updateHistory() {
  if (byId("overview").hidden) return;
  await recent.update(span, snapshot.interval_seconds);
  cards.showHistory(recent.series, span, snapshot.time);
}

function updateIncidents() {
  const id = linkedIncident();
  return id ? incidentView.update(id) : incidentList.update();
}

route();
repeat(1, updateSnapshot);
const hurryHistory = repeat(1, updateHistory);
const hurryIncidents = repeat(2, updateIncidents);

onPress(byId("spans"), "button", (value) => {
  span = Number(value);
  for (const button of byId("spans").children) button.setAttribute("aria-pressed", button.value === value);
  hurryHistory();
});

addEventListener("hashchange", () => {
  route();
  // The browser has tried this too, but before the target was shown.
  byId(linkedIncident() ? "incident" : location.hash.slice(1))?.scrollIntoView();
  hurryHistory();
  hurryIncidents();
});
