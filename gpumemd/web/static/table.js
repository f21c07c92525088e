// A table that sorts by any column, and keeps its order, its focus and its selected text through a refresh.

import { el, onPress, patch } from "./dom.js";
import { UNKNOWN } from "./format.js";

const collator = new Intl.Collator(undefined, { numeric: true });

const valueIn = (row, { key, value }) => (value ? value(row) : row[key]);
const classOf = ({ isText, folds }) => [isText && "text", folds && "folds"].filter(Boolean).join(" ") || null;

/** A row's cell in a column. `more` stands below it where the columns that fold have no room. */
export function cell(row, column) {
  const { show, format = (value) => value ?? UNKNOWN, more } = column;
  const content = show ? show(row) : format(valueIn(row, column));
  return el("td", { class: classOf(column), "data-more": more?.(row) }, content);
}

export class SortableTable {
  element = el("div", { class: "card flush" });
  #options;
  #rows = [];
  #whenEmpty = "";
  #sorted;
  #direction;
  #showsAll = false;

  /**
   * A column has a `key` and a `title`. It sorts by its `value(row)`, else by the row's field of that key, and
   * shows `show(row)`, else `format` of that value. Figures, which have a `format`, sort the largest first.
   * `keyOf(row)` tells rows apart, and `below(row)` gives further lines that belong to one.
   */
  constructor({ sortBy, firstRows = 50, below = () => [], ...options }) {
    this.#options = { firstRows, below, ...options };
    this.#sort(sortBy);
    onPress(this.element, "th button", (key) => {
      this.#sort(key);
      this.#draw();
    });
    onPress(this.element, ".more", () => {
      this.#showsAll = !this.#showsAll;
      this.#draw();
    });
  }

  show(rows, whenEmpty) {
    [this.#rows, this.#whenEmpty] = [rows, whenEmpty];
    this.#draw();
  }

  #sort(key) {
    const column = this.#options.columns.find((each) => each.key === key);
    this.#direction = column === this.#sorted ? -this.#direction : column.format ? -1 : 1;
    this.#sorted = column;
  }

  /** What is not known comes last, whichever the direction. */
  #compare(one, other) {
    const [a, b] = [one, other].map((row) => valueIn(row, this.#sorted));
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return this.#direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
  }

  #heading(column) {
    const order = column === this.#sorted && (this.#direction > 0 ? "ascending" : "descending");
    const button = el("button", { value: column.key, title: column.meaning }, column.title);
    return el("th", { scope: "col", class: classOf(column), "aria-sort": order }, button);
  }

  #draw() {
    const { columns, keyOf, below, firstRows } = this.#options;
    if (!this.#rows.length) return patch(this.element, el("p", { class: "empty" }, this.#whenEmpty));
    const rows = this.#rows.toSorted((a, b) => this.#compare(a, b) || collator.compare(keyOf(a), keyOf(b)));
    const headings = columns.map((column) => this.#heading(column));
    const groups = (this.#showsAll ? rows : rows.slice(0, firstRows)).map((row) => {
      const cells = columns.map((column) => cell(row, column));
      return el("tbody", { "data-key": keyOf(row) }, el("tr", { class: "row" }, cells), below(row));
    });
    const more = this.#showsAll ? `Show the first ${firstRows}` : `Show all ${rows.length}`;
    patch(
      this.element,
      el("div", { class: "scroller" }, el("table", {}, el("thead", {}, el("tr", {}, headings)), groups)),
      rows.length > firstRows && el("button", { class: "more" }, more),
    );
  }
}
