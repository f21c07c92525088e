// Talks to the daemon that served the page.

const PATIENCE_SECONDS = 5;

/** A request brought no figures. */
export class Unavailable extends Error {}

/** There was an answer, which says why not. */
export class Refusal extends Unavailable {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function get(path, query = {}, patience = PATIENCE_SECONDS) {
  // Not relative to the document, whose URL may hold the token, which `fetch` refuses.
  const url = new URL(`v1/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  let response;
  try {
    response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(patience * 1000) });
    if (response.ok) return await response.json();
  } catch (cause) {
    throw new Unavailable("no answer", { cause });
  }
  const { detail } = await response.json().catch(() => ({}));
  throw new Refusal(detail ?? `HTTP status ${response.status}`, response.status);
}

/** Runs `step` again and again, never twice at once, while the tab is in view. Returns a way to hurry it. */
export function repeat(seconds, step) {
  let wake = () => {};
  let isHurried = false;
  function hurry() {
    isHurried = true;
    wake();
  }
  async function run() {
    for (;;) {
      isHurried = false;
      if (!document.hidden) await step().catch(reportError);
      if (isHurried) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, seconds * 1000);
      });
    }
  }
  document.addEventListener("visibilitychange", hurry);
  run();
  return hurry;
}
