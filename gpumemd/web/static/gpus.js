// A card for each GPU.

import { el, patch } from "./dom.js";
import { bytes, counted, dotted, duration, migPlace, percent, shortUuid } from "./format.js";
import { endOf } from "./history.js";
import { ledgerBar, ledgerFigures } from "./ledger.js";
import { stackOf } from "./stack.js";
import { Timeline } from "./timeline.js";

const SHORTEST_SPAN = 60;

function sensorText({ utilization_ratio: busy, temperature_celsius: celsius, power_watts: watts }) {
  return dotted(
    busy !== undefined && `${percent(busy)} busy`,
    celsius !== undefined && `${Math.round(celsius)} °C`,
    watts !== undefined && `${Math.round(watts)} W`,
  );
}

function fillingChip({ name, pid, growth_bytes_per_minute: rate, seconds_until_full: seconds }) {
  const title = `${dotted(name, pid)} grows ${bytes(rate)}/min`;
  return el("a", { class: "chip warn", href: "#processes", title }, `full in ${duration(seconds)}`);
}

function heading(gpu, snapshot) {
  const [caught, filling] = [snapshot.caught_oom_events[gpu.gpu], snapshot.filling[gpu.gpu]];
  const chip = (text, look = "bad") => el("a", { class: `chip ${look}`, href: "#incidents" }, text);
  return el(
    "header",
    {},
    el("h3", { title: gpu.uuid }, `GPU ${gpu.gpu}`),
    el("span", { class: "muted" }, gpu.name),
    !gpu.up && chip("down"),
    gpu.oom_events > caught && chip(counted(gpu.oom_events - caught, "OOM")),
    caught > 0 && chip(counted(caught, "caught OOM"), "warn"),
    gpu.xid_events > 0 && chip(counted(gpu.xid_events, "Xid")),
    filling && fillingChip(filling),
    el("span", { class: "muted aside" }, sensorText(gpu.sensors)),
  );
}

function usage({ memory, unified }, { host, peak_window_seconds: window }) {
  const scale = unified ? host.capacity_bytes : memory.capacity_bytes;
  return [
    el(
      "p",
      { class: "usage" },
      el("strong", {}, bytes(memory.used_bytes)),
      el("span", { class: "muted" }, ` used of ${unified ? "the host's " : ""}${bytes(scale)}`),
      el(
        "span",
        { class: "aside" },
        el("i", { class: "peak" }),
        `${duration(window)} peak `,
        el("b", {}, bytes(memory.peak_bytes)),
      ),
    ),
    ledgerBar(memory, scale),
    ledgerFigures(memory),
  ];
}

function migInstance(place, { uuid, used_bytes, capacity_bytes }) {
  return el(
    "div",
    { class: "mig" },
    el("span", { title: uuid }, `${place} `, el("span", { class: "muted" }, shortUuid(uuid))),
    ledgerBar({ other_bytes: used_bytes }, capacity_bytes),
    el("span", {}, `${bytes(used_bytes)} of ${bytes(capacity_bytes)}`),
  );
}

export class GpuCards {
  #cards = [];

  constructor(element) {
    this.element = element;
  }

  show(snapshot) {
    for (const card of this.#cards.splice(snapshot.gpus.length)) card.element.remove();
    snapshot.gpus.forEach((gpu, i) => {
      const card = (this.#cards[i] ??= this.#addCard());
      card.uuid = gpu.uuid;
      if (gpu.up) card.capacity = gpu.memory.capacity_bytes; // A GPU that is down keeps its scale.
      patch(
        card.figures,
        heading(gpu, snapshot),
        gpu.note &&
          el(
            "p",
            { class: `notice ${gpu.up ? "warn" : "bad"}` },
            gpu.up ? gpu.note : `No figures: ${gpu.note}`,
          ),
        gpu.up && usage(gpu, snapshot),
        gpu.mig.map((instance, i) => migInstance(migPlace(gpu, i), instance)),
      );
    });
  }

  /** A young daemon's history fills the width, until there is `span` seconds of it. */
  showHistory(allSeries, span, now) {
    const last = Math.max(Math.floor(now) - 2, ...allSeries.map((each) => endOf(each) - 1));
    const oldest = Math.min(last - SHORTEST_SPAN + 1, ...allSeries.map((each) => each.start));
    const first = Math.max(last - span + 1, oldest);
    for (const { uuid, capacity, timeline } of this.#cards) {
      const stack = stackOf(allSeries.filter((series) => series.uuid === uuid));
      timeline.draw({ ...stack, first, last, capacity });
    }
  }

  #addCard() {
    const [figures, timeline] = [el("div", {}), new Timeline()];
    const element = el("article", { class: "card gpu" }, figures, timeline.element);
    this.element.append(element);
    return { element, figures, timeline };
  }
}
