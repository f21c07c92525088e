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

/** `scale` bytes fill the bar. */
export function ledgerBar(memory, scale) {
  const share = (size) => `${100 * Math.min(size / scale, 1)}%`;
  const peak = memory.peak_bytes;
  return el(
    "div",
    { class: "bar" },
    el(
      "div",
      { class: "parts" },
      partsOf(memory)
        .filter(({ name, size }) => size > 0 && name !== "free")
        .map(({ name, size }) =>
          el("i", { class: name, style: `width: ${share(size)}`, title: `${name} ${bytes(size)}` }),
        ),
    ),
    peak > 0 &&
      el("i", {
        class: "peak",
        style: `left: ${share(peak + (memory.driver_reserved_bytes ?? 0))}`,
        title: `peak ${bytes(peak)}`,
      }),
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
