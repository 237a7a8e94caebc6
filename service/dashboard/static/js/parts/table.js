// Tables and their pagers.

import { fill, h } from "../dom.js";
import { count } from "../format.js";

/** A column is { title, cell(row, index), class, sorted }. The class "wide" hides it on a narrow screen. */
export function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const head = shown.map((column) => h("th", { scope: "col", class: column.class, "aria-sort": column.sorted }, column.title));
  const line = (row, index) => h("tr", shown.map((column) => h("td", { class: column.class }, column.cell(row, index))));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** The id of the pager's button that was last pressed, until its new rows are shown. */
let turned;

/** Scrolls up to the first of the rows that a pager has turned to. */
export function revealTurnedPage() {
  const rows = turned && document.getElementById(turned)?.closest(".panel");
  turned = null;
  const room = Number.parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop);
  if (rows && rows.getBoundingClientRect().top < room) rows.scrollIntoView();
}

/** Nothing if all rows fit on one page. `name` makes the buttons' ids, by which they keep the focus.
 * With `open`, there may be more rows than `total`. */
export function pager(name, { offset, limit, total, open }, turnTo) {
  if (total <= limit && !offset) return null;
  const button = (label, target, possible) => {
    const onclick = () => {
      if (!possible) return;
      turned = `${name}-${label}`;
      turnTo(target);
    };
    return h("button", { id: `${name}-${label}`, type: "button", "aria-disabled": String(!possible), onclick }, label);
  };
  const range = offset < total ? `${count(offset + 1)}–${count(Math.min(offset + limit, total))}` : "None";
  return h(
    "div.pager",
    h("span", open ? range : `${range} of ${count(total)}`),
    button("Previous", Math.max(Math.min(offset, total) - limit, 0), offset > 0),
    button("Next", offset + limit, offset + limit < total),
  );
}

/** A table of rows that are all at hand, a page at a time. */
export function pagedTable(name, columns, rows, limit = 15) {
  const box = h("div.paged");
  const draw = (offset) => fill(box, table(columns, rows.slice(offset, offset + limit)), pager(name, { offset, limit, total: rows.length }, turnTo));
  const turnTo = (offset) => {
    draw(offset);
    revealTurnedPage();
  };
  return draw(0);
}

export const offsetOf = (params) => Math.max(Number.parseInt(params.offset) || 0, 0);
