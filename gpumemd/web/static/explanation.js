// What was in a job's memory when it failed, in the daemon's words.

import { el } from "./dom.js";
import { bytes } from "./format.js";

function rolesBar(roles) {
  const total = roles.reduce((sum, role) => sum + role.size_bytes, 0);
  const piece = ({ size_bytes: size, text }, i) =>
    el("i", { class: `process-${i}`, style: `width: ${(100 * size) / total}%`, title: text });
  const figure = ({ size_bytes: size, text }, i) =>
    el("div", {}, el("dt", {}, el("i", { class: `swatch process-${i}` }), text), el("dd", {}, bytes(size)));
  return [
    el("div", { class: "bar" }, el("div", { class: "parts" }, roles.map(piece))),
    el("dl", { class: "facts" }, roles.map(figure)),
  ];
}

function rowList(rows) {
  const row = ({ size_bytes: size, text }) => [el("dt", {}, bytes(size)), el("dd", {}, el("code", {}, text))];
  return el("dl", { class: "rows" }, rows.map(row));
}

/** `refusal` says why the names were not given, if they were asked for. */
export function explanationCard({ passage, explanation }, refusal) {
  const ask = el("button", { type: "button", class: "unlock" }, "Show them with the token");
  return el(
    "div",
    { class: "card explanation" },
    el("p", {}, passage.heading),
    passage.roles.length > 0 && rolesBar(passage.roles),
    passage.rows.length > 0 && rowList(passage.rows),
    passage.notes.map((note) => el("p", { class: "muted" }, note)),
    !explanation.private && el("p", {}, refusal ? `They cannot be shown: ${refusal}.` : ask),
  );
}
