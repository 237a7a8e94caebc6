// The list of results: filtered, sorted and paged by the URL.

import { change, link, withQuery } from "../address.js";
import { h } from "../dom.js";
import { bytes, count, counted, rate, sentence, words } from "../format.js";
import { CAVEATS, caveatTag } from "../parts/caveats.js";
import { describe } from "../parts/describe.js";
import { firstSteps } from "../parts/first-steps.js";
import { action, attempt, field, form, input, select } from "../parts/forms.js";
import { empty, heading, notice, panel, tag } from "../parts/frame.js";
import { startJobs } from "../parts/job-table.js";
import { isCpu, libraryName, problemLink, shortDirection, solverName, timeOn, when } from "../parts/labels.js";
import { offsetOf, pager, table } from "../parts/table.js";

const LIMIT = 50;
const MOST_NAMED = 10;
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
const STEPS = [
  "scale", "bias", "residual", "batchnorm", "factor", "gate", "pad", "glu", "max_pool", "statistics", "mask", "norm_sums",
];
const ACTIVATIONS = ["relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish", "sigmoid"];
/** The service does not count these filters' values. */
const UNCOUNTED_FILTERS = {
  fusion: ["Fused steps", ["none", "any", ...STEPS, ...ACTIVATIONS]],
  math: ["Math", ["exact", "tf32"]],
  caveat: ["Caveat", CAVEATS],
};
const NARROWING = ["q", ...Object.keys(FILTERS), ...Object.keys(UNCOUNTED_FILTERS)];
const LARGEST_PAGE = 1000;
const VALUE_NAMES = { library: libraryName, direction: words };

export async function render({ api, params, access }) {
  const query = Object.fromEntries([...NARROWING, "sort", "order"].map((name) => [name, params[name]]));
  const paging = { limit: LIMIT, offset: offsetOf(params) };
  const page = await api.get("results", { ...query, ...paging });
  if (page.problems.length === 1) {
    // Replacing the address keeps the Back button from landing here and jumping again.
    location.replace(link("problem", { problem: page.problems[0], device: params.device, library: params.library }));
    return new Promise((resolve) => api.signal.addEventListener("abort", resolve));
  }
  const isNarrowed = NARROWING.some((name) => params[name]);
  if (!page.total && !isNarrowed) return [heading("Problems", "Nothing is stored yet."), firstSteps((await api.get("overview")).command, access)];

  const box = searchBox(params.q);
  /** Whatever else is changed, the search is what the box holds by then. Another search starts at its first row. */
  const apply = (changes) => change({ ...changes, ...(box.value !== (params.q ?? "") && { q: box.value, offset: null }) });
  const outlet = h("div.stack");
  const onclick = (event) => attempt(event.currentTarget, outlet, () => download(api, query));
  const actions = [
    isNarrowed && h("a.button", { href: link("problems") }, "Clear filters"),
    h("button", { id: "csv", type: "button", onclick }, "Download CSV"),
    params.caveat && page.total > 0 && action("Measure these again", { access, outlet, class: "primary" }, () => refreshAll(api, query)),
  ];
  return [
    heading("Problems", h("span", { role: "status" }, counted(page.total, "result")), actions),
    form(() => apply({}), h("div.search", box, h("button", { id: "search" }, "Search"))),
    h(
      "div.fields.filters",
      Object.entries(FILTERS).map(([name, label]) => filter(name, label, countedOptions(name, page.choices[name], params[name]), params[name], apply)),
      Object.entries(UNCOUNTED_FILTERS).map(([name, [label, values]]) => filter(name, label, values.map((it) => [it, words(it)]), params[name], apply)),
    ),
    outlet,
    page.problems.some((name) => !page.results.some((it) => it.network_config === name)) && named(page.problems, params),
    panel(
      null,
      page.results.length ? table(columns(params, apply), page.results) : nothing(page),
      pager("results", { ...paging, total: page.total }, (offset) => apply({ offset })),
    ),
  ];
}

function searchBox(text) {
  return input("q", {
    type: "search",
    class: "mono",
    value: text,
    "aria-label": "Search",
    "data-search": true,
    placeholder: "Paste a driver line or key, or type words: conv fwd 64x56x56 relu",
    oninput: (event) => event.inputType === "insertFromPaste" && event.target.form.requestSubmit(),
  });
}

function countedOptions(name, choices, chosen) {
  const label = VALUE_NAMES[name] ?? String;
  return Object.entries(choices).map(([value, size]) => [value, value === chosen ? label(value) : `${label(value)} (${count(size)})`]);
}

function filter(name, label, options, chosen, apply) {
  const attributes = { class: chosen && "set", onchange: (event) => apply({ [name]: event.target.value }) };
  return field(label, select(name, [["", "all"], ...options], chosen, attributes));
}

function columns(params, apply) {
  const [sort, order] = [params.sort ?? "updated", params.order ?? "desc"];
  const sortable = (title, name, first = "desc") => {
    const next = name === sort ? { asc: "desc", desc: "asc" }[order] : first;
    const href = link("problems", { ...params, offset: null, sort: name, order: next });
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      apply({ sort: name, order: next });
    };
    return { title: h("a", { id: `sort-${name}`, href, onclick }, title), sorted: name === sort && `${order}ending` };
  };
  const problem = (it) => [problemLink(it, { brief: true }), h("span.below.narrow-only", it.device, " · ", solverName(it.solver), " ", caveatTag(it))];
  const source = (it) => (it.library === "miopen" ? tag("MIOpen") : caveatTag(it) || (it.effort && tag(it.effort, it.effort !== "find" && "good")));
  return [
    { title: "Operation", class: "wide nowrap", cell: (it) => `${it.operation} ${shortDirection(it.direction)}` },
    { ...sortable("Problem", "flops"), cell: problem },
    { title: "Type", class: "wide nowrap muted", cell: (it) => describe(it.network_config)?.type ?? `${it.dtype} ${it.layout}` },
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
  const links = problems.slice(0, MOST_NAMED).map((network_config) => h("span.below", problemLink({ network_config, device, library })));
  return notice("info", `That names ${counted(problems.length, "problem")}:`, links);
}

function nothing({ total, parse_error }) {
  if (total) return empty("There are no results this far down the list.");
  return empty("No result matches. Try fewer words or filters.", parse_error && h("span.below", `Read as a problem: ${sentence(parse_error)}`));
}

/** A plain find measures only what is outdated or was left out, and starts from the former best configs. */
async function refreshAll(api, query) {
  const all = [];
  for (let total = 1; all.length < total; ) {
    const page = await api.get("results", { ...query, limit: LARGEST_PAGE, offset: all.length });
    all.push(...page.results);
    total = page.total;
  }
  await startJobs(api, all, (size) => ({ name: `Refresh of ${counted(size, "result")}`, effort: "find", baseline: false }));
}

/** A plain link could not send the token. */
async function download(api, query) {
  const href = URL.createObjectURL(await api.blob(withQuery("results.csv", query)));
  h("a", { href, download: "hipfind-results.csv" }).click();
  URL.revokeObjectURL(href);
}
