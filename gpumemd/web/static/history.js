// The recent history of GPUs and processes. It is fetched whole once, and then only its newest seconds.

import { get } from "./api.js";

const OVERLAP_SECONDS = 3; // The newest points can still rise.
const PATIENCE_SECONDS = 30;

export const endOf = (series) => series.start + series.bytes.length;
export const pointAt = (series, second) => series.bytes[second - series.start] ?? null;

/** One series of two. Where both have a point, the higher counts. */
function join(one, other) {
  const start = Math.min(one.start, other.start);
  const bytes = Array(Math.max(endOf(one), endOf(other)) - start).fill(null);
  for (const series of [one, other]) {
    series.bytes.forEach((size, i) => {
      const at = series.start - start + i;
      if (size !== null) bytes[at] = Math.max(size, bytes[at]);
    });
  }
  return { ...other, start, bytes };
}

function cut(series, from, to) {
  const start = Math.max(series.start, from);
  return {
    ...series,
    start,
    bytes: series.bytes.slice(start - series.start, Math.max(to - series.start, 0)),
  };
}

/** A process that left a GPU and came back has several series, which become one. */
export function merged(allSeries) {
  const byIdentity = new Map();
  for (const series of allSeries) {
    const identity = [series.kind, series.uuid, series.pid, series.client_id, series.pool, series.name].join(
      "\n",
    );
    const earlier = byIdentity.get(identity);
    byIdentity.set(identity, earlier ? join(earlier, series) : series);
  }
  return [...byIdentity.values()];
}

export class History {
  series = [];
  #span = 0;
  #askedAt = 0;

  /** `interval` is the daemon's, since a sample can say what happened that long ago. */
  async update(span, interval) {
    const askedAt = Date.now() / 1000;
    const missed = Math.ceil(Math.abs(askedAt - this.#askedAt) + interval) + OVERLAP_SECONDS;
    const seconds = span === this.#span ? Math.min(missed, span) : span;
    this.#span = 0; // After a failure, another daemon may answer.
    const fresh = await get("history", { seconds, pools: false }, PATIENCE_SECONDS);
    [this.#span, this.#askedAt] = [span, askedAt];

    const [from, to] = [Math.min(...fresh.map((each) => each.start)), Math.max(...fresh.map(endOf))];
    const kept = seconds < span ? this.series.map((each) => cut(each, to - span, from)) : [];
    this.series = merged([...kept.filter((each) => each.bytes.length), ...fresh]);
  }
}
