// The part of the address that names an incident or a job.

export const incidentLink = (id) => `#incident/${id}`;
export const jobLink = (id) => `#job/${id}`;

/** Nothing while the overview is shown. */
export function linkedRecord() {
  const [, kind, id] = location.hash.match(/^#(incident|job)\/(\w[\w.-]*)/) ?? [];
  return kind && { kind, id };
}
