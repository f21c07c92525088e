// The newest incidents, each a link to its own view.

import { get } from "./api.js";
import { el, onPress, patch } from "./dom.js";
import { dayAndClock } from "./format.js";
import { adviceOf, incidentChips, incidentLink } from "./incident-labels.js";

const FIRST_FEW = 5;
const MOST = 9999;

function entry(incident) {
  return el(
    "a",
    { class: "incident", href: incidentLink(incident.id) },
    el(
      "header",
      {},
      incidentChips(incident),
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
    const focused = this.element.querySelector("a:focus")?.hash;
    patch(
      this.element,
      incidents.length
        ? incidents.slice(0, limit).map(entry)
        : el("p", { class: "empty" }, "No incident is on record."),
      incidents.length > limit && el("button", { class: "more" }, "Show older ones"),
    );
    // The links are reused, so a new incident moves each of the others to the next one.
    if (focused) {
      const link = [...this.element.querySelectorAll("a")].find(({ hash }) => hash === focused);
      (link ?? this.element.querySelector(".more"))?.focus({ preventScroll: true });
    }
  }
}
