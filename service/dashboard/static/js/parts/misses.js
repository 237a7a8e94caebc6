// The misses that cost most, with buttons that tune them.

import { change, go, link } from "../address.js";
import { h } from "../dom.js";
import { amount, count, counted } from "../format.js";
import { whyNoJob } from "./devices.js";
import { action, LIBRARIES, select } from "./forms.js";
import { empty, panel, tag } from "./frame.js";
import { problemLink, timeOn, when } from "./labels.js";
import { pager, table } from "./table.js";

/** `page` is an answer of /v1/misses to `query`. */
export function missesPanel(page, query, devices, { api, access }) {
  const outlet = h("div.stack");
  const tune = async (misses) => {
    const jobs = [];
    for (const [device, own] of Map.groupBy(misses, (miss) => miss.device)) {
      const workload = own.map((miss) => miss.network_config).join("\n");
      jobs.push(await api.post("jobs", { workload, device, name: counted(own.length, "costly miss", "costly misses") }));
    }
    if (jobs.length === 1) go("job", { id: jobs[0].id });
    else go("jobs");
  };
  const isOwn = query.library === "hipfind";
  const tunable = page.misses.filter((miss) => isOwn && !whyNoJob(devices, miss.device));
  const tuneOne = (miss) => action("Tune", { access, outlet, obstacle: whyNoJob(devices, miss.device), class: "small" }, () => tune([miss]));
  const columns = [
    { title: "Problem", cell: (miss) => [problemLink(miss), h("span.below", miss.device, " · last asked ", when(miss.asked_at))] },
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
