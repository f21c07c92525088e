// How incidents are labelled.

import { el } from "./dom.js";
import { capitalized } from "./format.js";
import { CAUSES, KINDS } from "./wording.js";

const OUTCOMES = { true: "fatal", false: "caught" };

export const wordingOf = ({ kind, fatal }) => KINDS[`${kind} ${OUTCOMES[fatal]}`] ?? KINDS[kind];
export const lookOf = (incident) => (wordingOf(incident).grave ? "bad" : "warn");
export const adviceOf = ({ advice }) => advice && el("p", { class: "advice" }, advice);

export function incidentChips(incident) {
  const chip = (text, look = "") => text && el("span", { class: `chip ${look}` }, text);
  return [
    chip(capitalized(wordingOf(incident).name), lookOf(incident)),
    chip(incident.gpu !== undefined && `GPU ${incident.gpu}`),
    chip(capitalized(CAUSES[incident.cause])),
    chip(incident.count > 1 && `${incident.count} times`),
    chip(incident.simulated && "Simulated", "simulated"),
  ];
}
