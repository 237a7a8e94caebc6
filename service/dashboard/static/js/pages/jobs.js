// Checking a workload's coverage, starting a job, and the jobs so far.

import { change, go } from "../address.js";
import { fill, h } from "../dom.js";
import { coveragePanels } from "../parts/coverage.js";
import { deviceOptions, listDevices } from "../parts/devices.js";
import { action, attempt, EFFORTS, field, form, input, LIBRARIES, select, textArea, valuesOf } from "../parts/forms.js";
import { empty, errorNotice, heading, panel } from "../parts/frame.js";
import { isActive, jobTable, poll } from "../parts/job-table.js";
import { offsetOf, pager } from "../parts/table.js";

const LIMIT = 20;
const NAME_CHARS = 200;

export async function render(visit) {
  const { api, params } = visit;
  const offset = offsetOf(params);
  const list = h("div.paged");
  // One more than is shown tells whether there is a next page.
  const update = async () => {
    const { jobs } = await api.get("jobs", { limit: LIMIT + 1, offset });
    const paging = { offset, limit: LIMIT, total: offset + jobs.length, open: jobs.length > LIMIT };
    const rows = jobs.length ? jobTable(jobs.slice(0, LIMIT)) : empty("No jobs yet. Paste a log above to start one.");
    fill(list, rows, pager("jobs", paging, (offset) => change({ offset })));
    return jobs.some(isActive);
  };
  const [devices, anyActive] = await Promise.all([listDevices(api), update()]);
  if (anyActive) poll(api, update);
  return [heading("Jobs", "A job tunes every problem in a workload, the most costly first."), newJob(devices, visit), panel("All jobs", list)];
}

function newJob(devices, { api, params, access }) {
  const [errors, coverage] = [h("div.stack"), h("div.stack")];
  const workload = async () => {
    if (file.files.length) return textOf(file.files[0]);
    if (text.reportValidity()) return text.value;
  };
  let latest;
  const cover = async () => {
    const mine = (latest = Symbol());
    const { device, library } = valuesOf(fields);
    fill(errors);
    fill(coverage);
    try {
      const content = await workload();
      const report = content !== undefined && (await api.post("coverage", { workload: content, device, library }));
      if (report && mine === latest) fill(coverage, coveragePanels(report));
    } catch (error) {
      if (mine === latest) fill(errors, errorNotice(error));
    }
  };
  const start = async () => {
    const content = await workload();
    if (content === undefined || !fields.reportValidity()) return;
    const { name = file.files[0]?.name.slice(0, NAME_CHARS), device, effort, budget } = valuesOf(fields);
    const job = await api.post("jobs", { workload: content, name, device, effort, budget_s: budget && budget * 60 });
    go("job", { id: job.id });
  };

  // The workload is the text or the file, whichever came last.
  const oninput = (event) => {
    file.value = "";
    text.required = true;
    if (event.inputType === "insertFromPaste") cover();
    else fill(coverage);
  };
  const onchange = () => {
    text.value = "";
    text.required = !file.files.length;
    if (file.files.length) cover();
  };
  const again = { onchange: () => (text.value || file.files.length) && cover() };
  const placeholder = "Paste a log made with MIOPEN_ENABLE_LOGGING_CMD=1, driver lines, network configs or JSON Lines";
  const text = textArea("workload", "", { rows: 4, required: true, wrap: "off", placeholder, oninput });
  const file = input("log", { type: "file", onchange });
  const check = h("button", "Check coverage");
  const fields = form(
    () => attempt(check, errors, cover),
    field("Workload", text),
    h("div.row", h("label.muted", { for: "log" }, "Or upload a log"), file),
    h(
      "div.fields.roomy",
      field("Name", input("name", { maxlength: NAME_CHARS, placeholder: "optional" })),
      field("Device", select("device", [["", "the service's default"], ...deviceOptions(devices)], params.device, again)),
      field("Effort", select("effort", EFFORTS, "tune")),
      field("Budget, minutes", input("budget", { type: "number", min: 0.01, step: "any", placeholder: "none" })),
      field("Coverage by", select("library", LIBRARIES, params.library, again)),
    ),
    errors,
    h("div.row.end", check, action("Start tuning", { access, outlet: errors, class: "primary" }, start)),
  );
  return [panel("New job", fields), coverage];
}

function textOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(Object.assign(new Error(`${file.name} cannot be read: choose it again`), { status: 400 }));
    reader.readAsText(file);
  });
}
