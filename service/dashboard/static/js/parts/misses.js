// The misses that cost most, with buttons that tune them.

import { change, link } from "../address.js";
import { h } from "../dom.js";
import { amount, count, counted, sentence } from "../format.js";
import { whyNoJob } from "./devices.js";
import { action, LIBRARIES, select } from "./forms.js";
import { empty, panel, tag } from "./frame.js";
import { startJobs } from "./job-table.js";
import { problemLink, timeOn, when } from "./labels.js";
import { pager, table } from "./table.js";

/** `page` is an answer of /v1/misses to `query`. */
export function missesPanel(page, query, devices, { api, access }) {
  const outlet = h("div.stack");
  const tune = (misses) => startJobs(api, misses, (size) => ({ name: counted(size, "costly miss", "costly misses") }));
  const isOwn = query.library === "hipfind";
  const tunable = page.misses.filter((miss) => !miss.obstacle && !miss.job_id && !whyNoJob(devices, miss.device));
  const tuneOne = (miss) => {
    if (miss.job_id) return h("a", { href: link("job", { id: miss.job_id }) }, "being tuned");
    if (miss.obstacle) return tag("cannot run", "bad");
    return action("Tune", { access, outlet, obstacle: whyNoJob(devices, miss.device), class: "small" }, () => tune([miss]));
  };
  const problem = (miss) => [
    problemLink(miss),
    h("span.below", miss.device, " · last asked ", when(miss.asked_at)),
    isOwn && miss.obstacle && h("span.below", sentence(miss.obstacle)),
  ];
  const columns = [
    { title: "Problem", cell: problem },
    { title: "Asked", class: "number wide", cell: (miss) => count(miss.hits + miss.misses) },
    { title: "Work", class: "number wide", cell: (miss) => amount(miss.flops, "FLOP") },
    { title: "Untuned", class: "number", cell: (miss) => (miss.time_us ? timeOn(miss.device, miss.time_us) : tag("missing", "warn")) },
    isOwn && { title: h("span.unseen", "Action"), class: "number", cell: tuneOne },
  ];
  const onchange = (event) => change({ misses: event.target.value });
  const actions = [
    select("misses", LIBRARIES, query.library, { "aria-label": "Library of the misses", onchange }),
    tunable.length > 0 && action(tunable.length > 1 ? `Tune these ${tunable.length}` : "Tune it", { access, outlet, class: "primary" }, () => tune(tunable)),
  ];
  const advice = h("p.muted", "Only MIOpen can tune its own solvers. ", h("a", { href: link("jobs", { library: "miopen" }) }, "A log's coverage"), " gives the commands.");
  return panel(
    { title: "Most costly misses", note: "asked for and not yet tuned", actions },
    outlet,
    page.total ? [table(columns, page.misses), !isOwn && advice] : empty("No find has missed a problem that is still untuned."),
    pager("misses", { ...query, total: page.total }, (offset) => change({ offset })),
  );
}
