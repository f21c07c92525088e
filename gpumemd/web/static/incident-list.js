// The newest incidents, each a link to its own view.

import { incidentLink } from "./address.js";
import { get } from "./api.js";
import { el, onPress, patch } from "./dom.js";
import { dayAndClock, ownerAndUser } from "./format.js";
import { adviceOf, incidentChips } from "./incident-labels.js";

const FIRST_FEW = 5;
const MOST = 9999;

export function incidentEntry(incident) {
  return el(
    "a",
    { class: "incident", href: incidentLink(incident.id), "data-key": incident.id },
    el(
      "header",
      {},
      incidentChips(incident),
      el("span", { class: "muted" }, ownerAndUser(incident.owner)),
      el("time", { class: "muted aside" }, dayAndClock(incident.time)),
    ),
    el("p", {}, incident.verdict),
    adviceOf(incident),
  );
}

export class IncidentList {
  #limit = FIRST_FEW;

  constructor(element, onMoreWanted) {
    this.element = element;
    onPress(element, ".more", () => {
      this.#limit = Math.min(4 * this.#limit, MOST);
      onMoreWanted();
    });
  }

  async update() {
    const limit = this.#limit;
    const incidents = await get("incidents", { limit: limit + 1 });
    patch(
      this.element,
      incidents.length
        ? incidents.slice(0, limit).map(incidentEntry)
        : el("p", { class: "empty" }, "No incident is on record."),
      incidents.length > limit && el("button", { class: "more" }, "Show older ones"),
    );
  }
}
