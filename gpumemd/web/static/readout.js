// The figures of one second of a timeline, and how a pointer or a key chooses that second.

import { el } from "./dom.js";
import { bytes, clockAndZone } from "./format.js";
import { pointAt } from "./history.js";

const SNAP_PIXELS = 8;

export const layerLabel = ({ look, name, detail }) => [
  el("i", { class: `swatch ${look}` }),
  el("bdi", {}, name),
  detail && el("small", {}, detail),
];

/** The column under the pointer, or a fuller one close by, since a peak can be one pixel wide. */
export function columnAt(clientX, box, totals) {
  const perPixel = totals.length / box.width;
  const pointed = Math.min(Math.max(Math.floor((clientX - box.left) * perPixel), 0), totals.length - 1);
  let fullest = pointed;
  for (let away = 1; away <= SNAP_PIXELS * perPixel; away++) {
    for (const x of [pointed - away, pointed + away]) {
      if ((totals[x] ?? -1) > (totals[fullest] ?? -1)) fullest = x;
    }
  }
  return fullest;
}

/** Of the processes that share a layer, the largest and the one that rose most get their own lines. */
function unfolded({ members, look }, second, before) {
  const size = ({ series }) => pointAt(series, second);
  const rise = (member) => size(member) - pointAt(member.series, before);
  const present = members.filter((member) => size(member) !== null);
  const most = (measure) => present.reduce((a, b) => (measure(b) > measure(a) ? b : a));
  const named = [...new Set([most(size), ...(rise(most(rise)) > 0 ? [most(rise)] : [])])];
  const rest = present.filter((member) => !named.includes(member));
  const lines = named.map((member) => [{ ...member, look }, size(member)]);
  const restSize = rest.reduce((sum, member) => sum + size(member), 0);
  return rest.length ? [...lines, [{ look, name: `${rest.length} more` }, restSize]] : lines;
}

export function readout({ layers, total, totalName }, columns, x) {
  const [second, before] = [columns[x], columns[x - 1] ?? columns[x]];
  const line = (name, size) => el("p", {}, name, el("b", {}, bytes(size)));
  const present = layers
    .filter(({ series }) => pointAt(series, second) !== null)
    .reverse()
    .flatMap((layer) =>
      layer.members ? unfolded(layer, second, before) : [[layer, pointAt(layer.series, second)]],
    );
  const share = (x + 0.5) / columns.length;
  return el(
    "div",
    { class: "cursor", style: `left: ${100 * share}%` },
    el(
      "div",
      { class: share > 0.5 ? "leftward" : "rightward", role: "tooltip" },
      line(`${clockAndZone(second)}, ${totalName}`, pointAt(total, second)),
      present.map(([layer, size]) => line(layerLabel(layer), size)),
    ),
  );
}
