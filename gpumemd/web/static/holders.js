// Who held what on the GPU at the moment of an incident.

import { el } from "./dom.js";
import { UNKNOWN, bytes, dotted, ownerAndUser } from "./format.js";
import { lookOf, wordingOf } from "./incident-labels.js";
import { SortableTable } from "./table.js";
import { ROLES } from "./wording.js";

const nameOf = ({ name, pid }) => name ?? (pid ? UNKNOWN : "unattributed");

function roleChip(incident, { role }) {
  if (role === "victim") return el("span", { class: `chip ${lookOf(incident)}` }, wordingOf(incident).victim);
  return role && el("span", { class: role === "culprit" ? "chip warn" : "chip" }, ROLES[role]);
}

const COLUMNS = [
  {
    key: "name",
    title: "Process",
    isText: true,
    value: nameOf,
    show: (holder) => [
      el("bdi", {}, nameOf(holder)),
      holder.rank !== undefined && el("small", { class: "muted" }, ` rank ${holder.rank}`),
      " ",
      holder.chip(),
    ],
    more: (holder) => dotted(holder.pid, ownerAndUser(holder.owner)),
  },
  { key: "pid", title: "PID", folds: true },
  { key: "owner", title: "Owner", isText: true, folds: true, value: (holder) => ownerAndUser(holder.owner) },
  { key: "memory_bytes", title: "Memory", format: bytes },
  { key: "growth_bytes", title: "Grew by", format: bytes },
  { key: "pool_used_bytes", title: "Live", format: bytes },
  {
    key: "cached",
    title: "Cached",
    format: bytes,
    value: ({ pool_used_bytes: live, pool_reserved_bytes: reserved }) => reserved && reserved - live,
  },
];

export class HolderTable extends SortableTable {
  constructor() {
    super({
      columns: COLUMNS,
      sortBy: "memory_bytes",
      keyOf: ({ pid, name }) => `${pid} ${name}`,
      firstRows: Infinity,
    });
  }

  /** Returns its element, which keeps the reader's order when the incident is drawn again. */
  of(incident) {
    this.show(incident.holders.map((holder) => ({ ...holder, chip: () => roleChip(incident, holder) })));
    return this.element;
  }
}
