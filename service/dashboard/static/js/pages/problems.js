// The list of results: filtered, sorted and paged by the URL.

import { change, link, withQuery } from "../address.js";
import { h } from "../dom.js";
import { bytes, count, counted, rate, sentence, words } from "../format.js";
import { firstSteps } from "../parts/first-steps.js";
import { attempt, field, form, input, select } from "../parts/forms.js";
import { empty, heading, notice, panel, tag } from "../parts/frame.js";
import { isCpu, libraryName, problemLink, shortDirection, solverName, timeOn, when } from "../parts/labels.js";
import { offsetOf, pager, table } from "../parts/table.js";

const LIMIT = 50;
const FILTERS = {
  operation: "Operation",
  direction: "Direction",
  device: "Device",
  dtype: "Type",
  layout: "Layout",
  solver: "Solver",
  library: "Library",
  effort: "Effort",
};
const VALUE_NAMES = { library: libraryName, direction: words };

export async function render({ api, params }) {
  const query = Object.fromEntries(["q", "sort", "order", ...Object.keys(FILTERS)].map((name) => [name, params[name]]));
  const paging = { limit: LIMIT, offset: offsetOf(params) };
  const page = await api.get("results", { ...query, ...paging });
  if (page.problems.length === 1) {
    // Replacing the address keeps the Back button from landing here and jumping again.
    location.replace(link("problem", { problem: page.problems[0], device: params.device, library: params.library }));
    return new Promise((resolve) => api.signal.addEventListener("abort", resolve));
  }
  const isNarrowed = Boolean(params.q) || Object.keys(FILTERS).some((name) => params[name]);
  if (!page.total && !isNarrowed) return [heading("Problems", "Nothing is stored yet."), firstSteps()];

  const outlet = h("div.stack");
  const onclick = (event) => attempt(event.currentTarget, outlet, () => download(api, query));
  const actions = [
    isNarrowed && h("a.button", { href: link("problems") }, "Clear filters"),
    h("button", { id: "csv", type: "button", onclick }, "Download CSV"),
  ];
  return [
    heading("Problems", h("span", { role: "status" }, counted(page.total, "result")), actions),
    search(params),
    h("div.fields.filters", Object.keys(FILTERS).map((name) => filter(name, page.choices[name], params[name]))),
    outlet,
    page.problems.length > 0 && named(page.problems, params),
    panel(
      null,
      page.results.length ? table(columns(params), page.results) : nothing(page),
      pager("results", { ...paging, total: page.total }, (offset) => change({ offset })),
    ),
  ];
}

function search(params) {
  const box = input("q", {
    type: "search",
    class: "mono",
    value: params.q,
    "aria-label": "Search",
    "data-search": true,
    placeholder: "Paste a driver line or key, or type part of a shape: 64x56x56",
    oninput: (event) => event.inputType === "insertFromPaste" && event.target.form.requestSubmit(),
  });
  return form(({ q }) => change({ q }), h("div.search", box, h("button", { id: "search" }, "Search")));
}

function filter(name, choices, chosen) {
  const label = VALUE_NAMES[name] ?? String;
  const options = Object.entries(choices).map(([value, size]) => [value, value === chosen ? label(value) : `${label(value)} (${count(size)})`]);
  const attributes = { class: chosen && "set", onchange: (event) => change({ [name]: event.target.value }) };
  return field(FILTERS[name], select(name, [["", "all"], ...options], chosen, attributes));
}

function columns(params) {
  const [sort, order] = [params.sort ?? "updated", params.order ?? "desc"];
  const sortable = (title, name, first = "desc") => {
    const next = name === sort ? { asc: "desc", desc: "asc" }[order] : first;
    const href = link("problems", { ...params, offset: null, sort: name, order: next });
    return { title: h("a", { id: `sort-${name}`, href }, title), sorted: name === sort && `${order}ending` };
  };
  const problem = (it) => [problemLink(it, { brief: true }), h("span.below.narrow-only", it.device, " · ", solverName(it.solver))];
  const source = (it) => (it.library === "miopen" ? tag("MIOpen") : tag(it.effort ?? "partial", it.effort && it.effort !== "find" && "good"));
  return [
    { title: "Operation", class: "wide nowrap", cell: (it) => `${it.operation} ${shortDirection(it.direction)}` },
    { ...sortable("Problem", "flops"), cell: problem },
    { title: "Type", class: "wide nowrap muted", cell: (it) => `${it.dtype} ${it.layout}` },
    { title: "Device", class: "wide nowrap muted", cell: (it) => h("span", { title: it.device }, it.device.split(":", 2).join(":")) },
    { ...sortable("Winner", "solver", "asc"), class: "wide tight", cell: (it) => solverName(it.solver) },
    { ...sortable("Time", "time"), class: "number", cell: (it) => timeOn(it.device, it.time_us) },
    { ...sortable("Rate", "rate"), class: "number wide", cell: (it) => h("span", { class: isCpu(it.device) && "cpu" }, rate(it.flops, it.time_us, "FLOP")) },
    { ...sortable("Workspace", "workspace"), class: "number wide", cell: (it) => bytes(it.workspace_bytes) },
    { title: "From", class: "wide", cell: source },
    { ...sortable("Updated", "updated"), class: "number wide", cell: (it) => when(it.updated_at) },
  ];
}

function named(problems, { device, library }) {
  const links = problems.map((network_config) => h("span.below", problemLink({ network_config, device, library })));
  return notice("info", `That names ${counted(problems.length, "problem")}:`, links);
}

function nothing({ total, parse_error }) {
  if (total) return empty("There are no results this far down the list.");
  return empty("No result matches. Try fewer words or filters.", parse_error && h("span.below", `Read as a problem: ${sentence(parse_error)}`));
}

/** A plain link could not send the token. */
async function download(api, query) {
  const href = URL.createObjectURL(await api.blob(withQuery("results.csv", query)));
  h("a", { href, download: "hipfind-results.csv" }).click();
  URL.revokeObjectURL(href);
}
