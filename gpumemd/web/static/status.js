// Says how far the figures on the page can be trusted.

import { Refusal } from "./api.js";
import { el, patch } from "./dom.js";
import { bytes, clockAndZone, dotted } from "./format.js";
import { STORE_DOWN } from "./wording.js";

const GRACE_SECONDS = 2;

/** By the daemon's clock alone, since the browser's may be wrong. */
function conditionOf(snapshot, failures) {
  const failure = failures.snapshot;
  if (failure) {
    const since = snapshot ? ` These figures are from ${clockAndZone(snapshot.time)}.` : "";
    if (failure.status === 401) {
      const text = `The daemon refuses the token. Reload the page to give its current one.${since}`;
      return { badge: "Token refused", look: "bad", isStale: true, text };
    }
    const what =
      failure instanceof Refusal
        ? `The daemon's address answers: ${failure.message}.`
        : "The daemon does not answer.";
    return { badge: "Unreachable", look: "bad", isStale: true, text: `${what}${since} Trying again.` };
  }
  if (snapshot.note) return { badge: "NVML down", look: "bad", text: `NVML is down: ${snapshot.note}` };
  if (!snapshot.sampled_at)
    return { badge: "Starting", look: "warn", text: "The first sample is still being taken." };
  const age = snapshot.time - snapshot.sampled_at;
  if (age > snapshot.interval_seconds + GRACE_SECONDS) {
    return {
      badge: "Stale",
      look: "warn",
      isStale: true,
      text: `The last sample is ${Math.round(age)} s old.`,
    };
  }
  const down = snapshot.gpus.filter((gpu) => !gpu.up).map((gpu) => gpu.gpu);
  if (down.length)
    return { badge: "GPU down", look: "bad", text: `There are no figures from GPU ${down.join(", ")}.` };
  if (!snapshot.gpus.length) return { badge: "No GPU", look: "warn", text: "The driver lists no GPU." };
  const behind = Object.entries(failures).filter(([, error]) => error);
  if (behind.length) {
    const text = behind.map(([part, error]) => `The ${part} cannot be updated: ${error.message}.`).join(" ");
    return { badge: "Partly stale", look: "warn", text };
  }
  return { badge: "Live", look: "good" };
}

function describeNode({ host, driver_version: driver, version }) {
  return dotted(
    `host memory ${bytes(host.available_bytes)} of ${bytes(host.capacity_bytes)} available`,
    driver && `driver ${driver}`,
    `version ${version}`,
  );
}

/** `snapshot` is the last one that came, if any did. `failures` says why a part's latest fetch failed. */
export function showStatus(snapshot, failures) {
  const { badge, look, text, isStale = false } = conditionOf(snapshot, failures);
  document.body.classList.toggle("stale", isStale);
  document.title = dotted(
    look !== "good" && badge,
    snapshot?.simulated && "Simulated",
    snapshot?.host.name ?? location.host,
    "gpumemd",
  );
  patch(document.getElementById("name"), snapshot?.host.name);
  patch(document.getElementById("node"), snapshot && describeNode(snapshot));
  patch(
    document.getElementById("badges"),
    snapshot?.simulated && el("span", { class: "chip simulated" }, "Simulated data"),
    el("span", { class: `chip lamp ${look}` }, badge),
  );
  patch(
    document.getElementById("notices"),
    text && el("p", { class: `notice ${look}` }, text),
    snapshot?.store_up === false && el("p", { class: "notice warn" }, STORE_DOWN),
  );
}
