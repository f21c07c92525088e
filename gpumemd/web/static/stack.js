// Arranges one GPU's series as the layers of a timeline.

import { ownerAndUser } from "./format.js";
import { endOf, pointAt } from "./history.js";

const MOST_NAMED = 7; // As many as there are colours that can be told apart.

const peakOf = (series) => Math.max(...series.bytes);

const layerOf = (series) => ({
  series,
  name: series.name ?? "PID",
  detail: series.pid,
  title: ownerAndUser(series.owner),
});

function sum(allSeries) {
  const start = Math.min(...allSeries.map((each) => each.start));
  const bytes = Array(Math.max(...allSeries.map(endOf)) - start).fill(null);
  for (const series of allSeries) {
    for (let second = series.start; second < endOf(series); second++) {
      const size = pointAt(series, second);
      if (size !== null) bytes[second - start] += size;
    }
  }
  return { start, bytes };
}

/** The processes with the highest peaks, and those in `featured`, get a layer each. The rest share one. */
export function stackOf(allSeries, featured = []) {
  const ranked = allSeries
    .filter((series) => series.kind === "process")
    .map((series) => ({ series, rank: featured.includes(series.pid) ? Number.MAX_VALUE : peakOf(series) }))
    .sort((a, b) => b.rank - a.rank || a.series.pid - b.series.pid)
    .map(({ series }) => series);
  const others = ranked.splice(MOST_NAMED);
  const layers = ranked
    .sort((a, b) => a.pid - b.pid)
    .map((series, i) => ({ ...layerOf(series), look: `process-${i}` }));
  if (others.length) {
    const members = others.map(layerOf);
    layers.push({ series: sum(others), members, look: "process-others", name: `${others.length} more` });
  }
  return { layers, total: allSeries.find((series) => series.kind === "gpu"), totalName: "used" };
}
