// The perf db at a glance.

import { link, refresh } from "../address.js";
import { bar, palette, shares, swatch } from "../charts/bars.js";
import { fill, h, joined } from "../dom.js";
import { count, counted, percent, sum } from "../format.js";
import { listDevices } from "../parts/devices.js";
import { firstSteps } from "../parts/first-steps.js";
import { empty, figures, heading, panel, tag } from "../parts/frame.js";
import { jobTable, poll } from "../parts/job-table.js";
import { isCpu, libraryName, shortDirection, solverName } from "../parts/labels.js";
import { missesPanel } from "../parts/misses.js";
import { offsetOf, table } from "../parts/table.js";

const MISSES = 5;
const NAMED_WINNERS = 3;
const ACTIVE_JOBS = { state: ["running", "queued"], limit: 1000 };
const SHOWN_JOBS = 8;

export async function render(visit) {
  const { api, params } = visit;
  const missQuery = { library: params.misses ?? "hipfind", limit: MISSES, offset: offsetOf(params) };
  const [overview, devices, { workers }, { jobs }, misses] = await Promise.all([
    api.get("overview"),
    listDevices(api),
    api.get("workers"),
    api.get("jobs", ACTIVE_JOBS),
    api.get("misses", missQuery),
  ]);
  const { wins } = overview;
  const running = followJobs(api, jobs);
  const missed = missesPanel(misses, missQuery, devices, visit);
  if (!wins.length) {
    return [
      heading("No results yet", "The perf db is empty. Here are three ways to get the first result."),
      firstSteps(overview.command, visit.access),
      running,
      overview.misses > 0 && missed,
      devicesPanel(devices, workers, overview.command),
    ];
  }
  return [
    heading("Overview"),
    headline(overview, devices, workers, jobs),
    running,
    h("div.split", h("div.stack", missed, winsPanel(wins)), h("div.stack", devicesPanel(devices, workers, overview.command), operationsPanel(wins))),
  ];
}

function headline({ wins, hits, misses }, devices, workers, jobs) {
  const own = wins.filter((it) => it.library === "hipfind");
  const [all, measured, tuned] = [sum(wins, (it) => it.problems), sum(own, (it) => it.problems), sum(own, (it) => it.tuned)];
  const running = jobs.filter((job) => job.state === "running").length;
  return figures(
    ["Measured results", count(measured), `${count(tuned)} tuned`],
    ["Imported results", count(all - measured), "from MIOpen"],
    ["Hit rate", percent(hits / (hits + misses)), `of ${counted(hits + misses, "find")}`],
    ["Devices attached", count(devices.filter((it) => it.attached).length), counted(workers.length, "worker")],
    ["Jobs running", count(running), `${count(jobs.length - running)} queued`],
  );
}

/** A panel of the jobs, if there are any. The whole page is shown again when one starts or ends, whoever started it. */
function followJobs(api, jobs) {
  const box = h("div.paged", jobTable(jobs.slice(-SHOWN_JOBS)));
  poll(api, async () => {
    const { jobs: now } = await api.get("jobs", ACTIVE_JOBS);
    const states = (list) => list.map((job) => job.id + job.state).join();
    if (states(now) !== states(jobs)) return refresh();
    return fill(box, jobTable(now.slice(-SHOWN_JOBS)));
  });
  return jobs.length > 0 && panel({ title: "Running jobs", actions: h("a", { href: link("jobs") }, "All jobs") }, box);
}

function winsPanel(wins) {
  const winners = (it) => {
    const entries = Object.entries(it.solvers).sort((a, b) => b[1] - a[1]);
    const [leaders, rest] = [entries.slice(0, NAMED_WINNERS), entries.slice(NAMED_WINNERS)];
    // One of hipfind's solvers has one colour in all rows. MIOpen has too many for that.
    const kin = wins.filter((each) => (it.library === "miopen" ? each === it : each.library === it.library && each.operation === it.operation));
    const colours = palette(kin.flatMap((each) => Object.keys(each.solvers)));
    const parts = leaders.map(([solver, size]) => ({ size, colour: colours(solver), title: solver, href: listOf(it, { solver }) }));
    if (rest.length) parts.push({ size: sum(rest, ([, size]) => size), colour: colours(null), title: counted(rest.length, "other"), href: listOf(it) });
    const key = ({ size, colour, title, href }) => h("a", { href }, swatch(colour), solverName(title), h("span.muted", percent(size / it.problems)));
    return parts.length ? [shares(parts), h("div.legend", parts.map(key))] : h("span.muted", "No solver has a time.");
  };
  const kind = (it) => h("a", { href: listOf(it) }, `${it.operation} ${shortDirection(it.direction)}`);
  const row = (it) => h("div.win", h("div", kind(it), h("span.below", counted(it.problems, "problem"))), h("div", winners(it)));
  const groups = [...Map.groupBy(wins, (it) => `${it.library} ${it.device}`).values()];
  groups.sort(([a], [b]) => a.library.localeCompare(b.library) || isCpu(a.device) - isCpu(b.device));
  const group = (members) => {
    const { device, library } = members[0];
    const title = h("h3.band", device, " ", tag(libraryName(library)), isCpu(device) && [" ", tag("cpu timings", "cpu")]);
    return [title, members.map(row)];
  };
  return panel("Which solvers win where", h("div.paged", groups.map(group)));
}

function listOf({ device, library, operation, direction }, more) {
  return link("problems", { device, library, operation, direction, ...more });
}

function devicesPanel(devices, workers, command) {
  const hosts = (device) => {
    const byHost = Map.groupBy(workers.filter((it) => it.device === device.id), (it) => it.host);
    return [...byHost].map(([host, own]) => `${counted(own.length, "worker")} on ${host}`);
  };
  const name = (it) => [
    h("a", { href: link("problems", { device: it.id }) }, it.name),
    isCpu(it.id) && [" ", tag("not a GPU", "cpu")],
    h("span.below", joined([it.model, ...hosts(it)])),
  ];
  const state = (it) => (it.attached ? tag("attached", "good") : it.backend ? tag("away", "warn") : tag("imported"));
  const columns = [
    { title: "Device", cell: name },
    { title: "State", class: "number", cell: state },
  ];
  const none = empty("No device. Start ", h("code", `${command} worker`), " with this service's --db.");
  return panel("Devices and workers", devices.length ? table(columns, devices) : none);
}

function operationsPanel(wins) {
  const rows = [...Map.groupBy(wins, (it) => it.operation)].map(([name, own]) => ({ name, size: sum(own, (it) => it.problems) }));
  rows.sort((a, b) => b.size - a.size);
  const columns = [
    { title: "Operation", cell: (it) => h("a", { href: link("problems", { operation: it.name }) }, it.name) },
    { title: h("span.unseen", "As a bar"), class: "grow", cell: (it) => bar(it.size / rows[0].size, "var(--accent)") },
    { title: "Problems", class: "number", cell: (it) => count(it.size) },
  ];
  return panel({ title: "Problems per operation", note: "on all devices" }, table(columns, rows));
}
