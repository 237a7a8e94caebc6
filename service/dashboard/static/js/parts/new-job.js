// The form that checks a workload's coverage and starts a job. One lasts for all visits, so nothing in it is lost.

import { go, here } from "../address.js";
import { ServiceCalls, CallError } from "../api.js";
import { fill, h } from "../dom.js";
import { keep } from "../memory.js";
import { coveragePanels } from "./coverage.js";
import { deviceOptions } from "./devices.js";
import { action, attempt, checkbox, EFFORTS, field, form, input, LIBRARIES, select, textArea, valuesOf } from "./forms.js";
import { errorNotice, panel } from "./frame.js";
import { NAME_CHARS } from "./job-table.js";

const GZIP = "\x1f\x8b";
const OTHER_PACKINGS = ["BZh", "\xfd7zXZ", "\x28\xb5\x2f\xfd", "PK\x03\x04"];

/** Gives its `content`, and `renewCoverage` to call when the perf db may have changed. */
export function newJob(devices, { params, access, kept }) {
  const { content, prepare, renewCoverage } = keep("new job", () => build(access));
  prepare(devices, kept.visited ? {} : params);
  kept.visited = true;
  return { content, renewCoverage };
}

function build(access) {
  const api = new ServiceCalls();
  const [errors, coverage] = [h("div.stack"), h("div.stack")];
  const workload = async () => {
    if (file.files.length) return textOf(file.files[0]);
    if (text.reportValidity()) return text.value;
  };
  let latest, shown;
  /** With `isRenewal`, what is shown stays unless it has changed. */
  const cover = async (isRenewal = false) => {
    const mine = (latest = Symbol());
    const { device, library } = valuesOf(fields);
    fill(errors);
    if (!isRenewal) fill(coverage);
    try {
      const content = await workload();
      const report = content !== undefined && (await api.post("coverage", { workload: content, device, library }));
      if (!report || mine !== latest || (isRenewal && JSON.stringify(report) === shown)) return;
      shown = JSON.stringify(report);
      fill(coverage, coveragePanels(report));
    } catch (error) {
      if (mine !== latest) return;
      fill(coverage);
      fill(errors, errorNotice(error));
    }
  };
  const coverAgain = () => (text.value || file.files.length) && cover();
  const start = async () => {
    const content = await workload();
    if (content === undefined || !fields.reportValidity()) return;
    const { name = file.files[0]?.name.slice(0, NAME_CHARS), device, effort, budget, baseline } = valuesOf(fields);
    const terms = { name, device, effort, budget_s: budget && budget * 60, baseline: Boolean(baseline) };
    const job = await api.post("jobs", { workload: content, ...terms });
    if (here().page === "jobs") go("job", { id: job.id });
  };

  // The workload is the text or the file, whichever came last.
  const oninput = (event) => {
    file.value = "";
    text.required = true;
    latest = null;
    if (event.inputType === "insertFromPaste") cover();
    else fill(coverage);
  };
  const onchange = () => {
    text.value = "";
    text.required = !file.files.length;
    if (file.files.length) cover();
  };
  const placeholder = "Paste a log made with MIOPEN_ENABLE_LOGGING_CMD=1, driver lines, network configs or JSON Lines";
  const text = textArea("workload", "", { rows: 4, required: true, wrap: "off", placeholder, oninput });
  const file = input("log", { type: "file", onchange });
  const device = select("device", [], null, { onchange: coverAgain });
  const library = select("library", LIBRARIES, null, { onchange: coverAgain });
  const check = h("button", "Check coverage");
  const fields = form(
    () => attempt(check, errors, cover),
    field("Workload", text),
    h("div.row", h("label.muted", { for: "log" }, "Or upload a log"), file),
    h(
      "div.fields.roomy",
      field("Name", input("name", { maxlength: NAME_CHARS, placeholder: "optional" })),
      field("Device", device),
      field("Effort", select("effort", EFFORTS, "tune")),
      field("Budget, minutes", input("budget", { type: "number", min: 0.01, step: "any", placeholder: "none" })),
      field("Coverage by", library),
    ),
    errors,
    h(
      "div.row.apart",
      checkbox("baseline", "Also time PyTorch", true),
      h("div.row", check, action("Start tuning", { access, outlet: errors, class: "primary" }, start)),
    ),
  );
  const renewCoverage = () => coverage.hasChildNodes() && cover(true);
  const prepare = (devices, params) => {
    const before = [device.value, library.value].join();
    const options = [["", "the service's default"], ...deviceOptions(devices)];
    const chosen = params.device ?? device.value;
    fill(device, [...select("device", options, chosen).options]).value = chosen;
    if (LIBRARIES.some(([value]) => value === params.library)) library.value = params.library;
    if (before !== [device.value, library.value].join()) coverAgain();
    else renewCoverage();
  };
  return { content: [panel("New job", fields), coverage], prepare, renewCoverage };
}

async function textOf(file) {
  const unreadable = () => Promise.reject(new CallError(400, `${file.name} cannot be read: check it, and choose it again`));
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 8).arrayBuffer().catch(unreadable)));
  if (OTHER_PACKINGS.some((mark) => start.startsWith(mark))) {
    throw new CallError(400, `${file.name} is compressed in a way that a browser cannot read: unpack it, or pack it with gzip`);
  }
  const unpack = () => new Response(file.stream().pipeThrough(new DecompressionStream("gzip"))).blob().catch(unreadable);
  const plain = start.startsWith(GZIP) ? await unpack() : file;
  // Unlike Blob.text, this follows a byte order mark.
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => resolve(unreadable());
    reader.readAsText(plain);
  });
}
