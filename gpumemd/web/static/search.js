// What the search boxes above the tables match.

/** "gpu 1" is one word, or the 1 would match any PID that has it. */
const wordsOf = (query) => query.toLowerCase().match(/gpu\s*\d+(?::\d+)?(?!\S)|\S+/g) ?? [];

function matches({ texts, places }, word) {
  const place = word.match(/^gpu\s*(\d+(?::\d+)?)$/)?.[1];
  if (place) return places.some((each) => place === each.place || place === String(each.gpu));
  const isUuid = (uuid) => /^(gpu|mig)-/.test(word) && uuid?.toLowerCase().startsWith(word);
  return (
    places.some((each) => word === each.place || isUuid(each.uuid) || isUuid(each.mig_uuid)) ||
    texts.join(" ").toLowerCase().includes(word)
  );
}

/** The rows that match every word. `describe(row)` gives its `texts`, and its `places` on GPUs. */
export function search(rows, query, describe) {
  const words = wordsOf(query);
  return rows.filter((row) => words.every((word) => matches(describe(row), word)));
}
