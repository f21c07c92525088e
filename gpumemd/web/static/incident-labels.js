// How incidents are labelled and addressed.

import { el } from "./dom.js";

const KINDS = { oom: "Out of memory", suspected_oom: "Inferred OOM", xid: "Xid error", gpu_lost: "GPU lost" };
const CAUSES = {
  neighbor: "A neighbour grew",
  own_growth: "The job itself grew",
  fragmentation: "Fragmentation",
  too_large: "Could never fit",
  own_limit: "Its own limit",
};

export const incidentLink = (id) => `#incident/${id}`;
export const linkedIncident = () => location.hash.match(/^#incident\/(\w+)/)?.[1];

export function incidentChips(incident) {
  const chip = (text, look = "") => text && el("span", { class: `chip ${look}` }, text);
  return [
    chip(KINDS[incident.kind], incident.inferred ? "warn" : "bad"),
    chip(incident.gpu !== undefined && `GPU ${incident.gpu}`),
    chip(CAUSES[incident.cause]),
    chip(incident.count > 1 && `${incident.count} times`),
    chip(incident.simulated && "Simulated", "simulated"),
  ];
}
