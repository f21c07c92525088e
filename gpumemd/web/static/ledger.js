// A GPU's ledger, as a bar and as figures.

import { el } from "./dom.js";
import { bytes } from "./format.js";

function partsOf(memory) {
  return [
    ["driver", memory.driver_reserved_bytes, "Reserved by the driver"],
    ["live", memory.pool_used_bytes, "In use in the pools that clients report"],
    ["cached", memory.pool_cached_bytes, "Held by those pools, but not in use"],
    ["other", memory.other_bytes, "In use outside any reported pool"],
    ["unattributed", memory.unattributed_bytes, "In use, but by no process that the driver lists"],
    ["free", memory.free_bytes, "Free"],
  ].map(([name, size, meaning]) => ({ name, size, meaning }));
}

const share = (size, scale) => `${100 * Math.min(size / scale, 1)}%`;

/** Each part has a `name` and a `size`. `scale` bytes fill the bar, and `mark` lies on top of it. */
export function partsBar(parts, scale, mark) {
  const piece = ({ name, size }) =>
    size > 0 &&
    el("i", { class: name, style: `width: ${share(size, scale)}`, title: `${name} ${bytes(size)}` });
  return el("div", { class: "bar" }, el("div", { class: "parts" }, parts.map(piece)), mark);
}

export function ledgerBar(memory, scale) {
  const { peak_bytes: peak, driver_reserved_bytes: reserved = 0 } = memory;
  const mark = el("i", {
    class: "peak",
    style: `left: ${share(peak + reserved, scale)}`,
    title: `peak ${bytes(peak)}`,
  });
  return partsBar(
    partsOf(memory).filter(({ name }) => name !== "free"),
    scale,
    peak > 0 && mark,
  );
}

export function ledgerFigures(memory) {
  return el(
    "dl",
    { class: "ledger" },
    partsOf(memory).map(({ name, size, meaning }) =>
      el(
        "div",
        { title: meaning },
        el("dt", {}, el("i", { class: `swatch ${name}` }), name),
        el("dd", {}, bytes(size)),
      ),
    ),
  );
}
