// Figures and names as text. What is not known is a dash, never 0.

export const UNKNOWN = "–";

const UNITS = ["KiB", "MiB", "GiB", "TiB", "PiB"];
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const ZONED = new Intl.DateTimeFormat(undefined, { timeStyle: "long", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const SHORT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});

export function bytes(size) {
  if (size == null) return UNKNOWN;
  if (size < 1024) return `${size} B`;
  for (const unit of UNITS) {
    size /= 1024;
    if (size < 1023.95 || unit === UNITS.at(-1)) return `${size.toFixed(1)} ${unit}`;
  }
}

/** In its two largest units: "45 s", "2 h 5 min". */
export function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  const s = Math.round(seconds);
  const parts = Object.entries({ d: s / 86400, h: (s / 3600) % 24, min: (s / 60) % 60, s: s % 60 });
  const largest = parts.findIndex(([, count]) => count >= 1);
  const shown = parts.slice(largest, largest + 2).filter(([, count]) => count >= 1);
  return shown.map(([unit, count]) => `${Math.floor(count)} ${unit}`).join(" ") || "0 s";
}

export const percent = (ratio) => (ratio == null ? UNKNOWN : `${Math.round(100 * ratio)}%`);
export const clock = (seconds) => CLOCK.format(seconds * 1000);
export const clockAndZone = (seconds) => ZONED.format(seconds * 1000);
export const dayAndClock = (seconds) => `${DAY.format(seconds * 1000)}, ${clockAndZone(seconds)}`;
export const shortDayAndClock = (seconds) => SHORT.format(seconds * 1000);
export const hours = (count) => count.toFixed(count < 1 ? 3 : 1);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

export function ownerName(owner = {}) {
  if (owner.pod) return `pod ${[owner.namespace, owner.pod].filter(Boolean).join("/")}`;
  if (owner.slurm_job) return `Slurm job ${owner.slurm_job}`;
  if (owner.container_id) return `container ${owner.container_id.slice(0, 12)}`;
  return owner.user && `user ${owner.user}`;
}

/** With the user, where the owner is a pod, container or Slurm job. */
export function ownerAndUser(owner = {}) {
  const [name, user] = [ownerName(owner), ownerName({ user: owner.user })];
  return name === user ? name : dotted(name, owner.user);
}

export const capitalized = (text) => text && text[0].toUpperCase() + text.slice(1);
export const poolName = (name, within) => (within ? `${name} in ${within}` : name);
export const migPlace = (gpu, position) => `${gpu.gpu}:${position}`;
export const shortUuid = (uuid) => uuid.slice(0, 12);
