// The stored families, with the variants that serve their sizes.

import { change, link } from "../address.js";
import { h } from "../dom.js";
import { count, counted } from "../format.js";
import { field, select } from "../parts/forms.js";
import { empty, heading, panel, tag } from "../parts/frame.js";
import { configText, familyLabel, solverName, timeOn, when } from "../parts/labels.js";
import { offsetOf, pager, table } from "../parts/table.js";

const LIMIT = 25;
const FILTERS = { operation: "Operation", device: "Device" };
const STATES = {
  outdated: ["warn", "Its solver's version, its kernel's source or the compiler has changed."],
  merged: [null, "It came from a file, without its code. It says where the next find starts."],
};

export async function render({ api, params }) {
  const paging = { limit: LIMIT, offset: offsetOf(params) };
  const page = await api.get("families", { operation: params.operation, device: params.device, ...paging });
  const isNarrowed = Object.keys(FILTERS).some((name) => params[name]);
  const meaning = "A family is a problem with each * left open. A call takes the variant that won nearest to its size.";
  if (!page.total && !isNarrowed) return [heading("Families", meaning), panel(null, empty("None is stored yet. PyTorch jobs and hipfind bundle find them."))];

  const filter = ([name, label]) => {
    const options = Object.entries(page.choices[name]).map(([value, size]) => [value, `${value} (${count(size)})`]);
    const attributes = { class: params[name] && "set", onchange: (event) => change({ [name]: event.target.value }) };
    return field(label, select(name, [["", "all"], ...options], params[name], attributes));
  };
  const rows = page.families.flatMap((family) => family.variants.map((variant) => ({ ...family, ...variant })));
  return [
    heading("Families", [h("span", { role: "status" }, counted(page.total, "family", "families")), ". ", meaning], isNarrowed && h("a.button", { href: link("families") }, "Clear filters")),
    h("div.fields.filters", Object.entries(FILTERS).map(filter)),
    panel(
      null,
      rows.length ? table(COLUMNS, rows) : empty("No family matches."),
      pager("families", { ...paging, total: page.total }, (offset) => change({ offset })),
    ),
  ];
}

const tags = (it) => [
  it.state in STATES && [" ", tag(it.state, ...STATES[it.state])],
  it.fixed && [" ", tag("deterministic", null, "It was chosen without timing, so that its results never change.")],
];

const COLUMNS = [
  { title: "Family", cell: (it) => [familyLabel(it.family), tags(it), h("span.below", it.device), h("span.below.narrow-only", "at ", it.sizes.join("×"), " · ", solverName(it.solver))] },
  { title: "Won at", class: "wide nowrap", cell: (it) => it.sizes.join("×") },
  { title: "Variant", class: "wide", cell: (it) => [solverName(it.solver), h("span.below", configText(it.config))] },
  { title: "Time", class: "number", cell: (it) => timeOn(it.device, it.time_us) },
  { title: "PyTorch at a new size", class: "number wide", cell: (it) => timeOn(it.device, it.pytorch_time_us) },
  { title: "Found", class: "number wide", cell: (it) => when(it.created_at) },
];
