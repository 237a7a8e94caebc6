// Uploading MIOpen's databases, and the files imported so far.

import { link } from "../address.js";
import { fill, h, joined } from "../dom.js";
import { bytes, count, counted } from "../format.js";
import { action, field, form, input, valuesOf } from "../parts/forms.js";
import { empty, errorNotice, heading, notice, panel } from "../parts/frame.js";
import { when } from "../parts/labels.js";
import { pagedTable } from "../parts/table.js";

export async function render({ api, access }) {
  const list = h("div.paged");
  const update = async () => fill(list, filesTable((await api.get("miopen/files")).files));
  await update();

  const [outlet, reports] = [h("div.stack"), h("div.stack", { "aria-live": "polite" })];
  const picker = input("files", { type: "file", multiple: true, required: true, "aria-label": "Files to import" });
  const upload = async () => {
    if (!fields.reportValidity()) return;
    const files = [...picker.files];
    const { origin = sharedOrigin(files), device, miopen_version } = valuesOf(fields);
    const places = files.map((file) => h("div.stack", notice("info", file.name, "waits for its turn.")));
    fill(reports, places);
    let allWent = true;
    for (const [index, file] of files.entries()) {
      fill(places[index], notice("info", file.name, `is being imported (${bytes(file.size)})…`));
      try {
        fill(places[index], outcome(await api.upload("import", { name: file.name, origin, device, miopen_version }, file)));
      } catch (error) {
        fill(places[index], errorNotice(error));
        allWent = false;
      }
    }
    if (allWent) picker.value = "";
    await update();
  };
  const button = action("Import", { access, outlet, class: "primary" }, upload);
  const fields = form(
    () => button.click(),
    dropZone(picker),
    h(
      "div.fields.roomy",
      field("Origin", input("origin", { maxlength: 300, placeholder: "their machine" })),
      field("Device", input("device", { maxlength: 300, placeholder: "from the name" })),
      field("MIOpen version", input("miopen_version", { maxlength: 300, placeholder: "from the name" })),
    ),
    h("div.row.apart", h("span.muted", "A file with the origin and name of an earlier one brings it up to date."), button),
  );
  return [
    heading("Import", "MIOpen's find-dbs and perf-dbs, or results that another hipfind exported."),
    panel(null, fields),
    outlet,
    reports,
    panel("Imported MIOpen files", list),
  ];
}

/** Files that are chosen together come from one machine, and one origin keeps its tuned configs with its times. */
function sharedOrigin(files) {
  return files.length > 1 ? `upload-${Math.max(...files.map((file) => file.lastModified)).toString(36)}` : undefined;
}

function dropZone(picker) {
  const over = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type === "drop") picker.files = event.dataTransfer.files;
  };
  const zone = h(
    "div.drop",
    { ondragover: over(true), ondragleave: over(false), ondrop: over(false) },
    h("strong", "Drop files here, or choose them"),
    h("span.muted", ".fdb.txt, .ufdb.txt, .udb.txt, .db or .jsonl, plain or .bz2. Yours are in ~/.config/miopen."),
    picker,
  );
  return zone;
}

function outcome({ name, kind, records, unchanged, devices, skipped, bad_lines }) {
  const library = kind === "results" ? "hipfind" : "miopen";
  const where = devices.map((device) => (kind === "perf" ? device : h("a", { href: link("problems", { device, library }) }, device)));
  const columns = [
    { title: "Line", class: "number muted", cell: (it) => count(it.line) },
    { title: "Why", class: "reason", cell: (it) => it.reason },
  ];
  const note = skipped > bad_lines.length && `the first ${bad_lines.length} of ${count(skipped)}`;
  return [
    notice(
      skipped || !records ? "warn" : "good",
      name,
      `has ${counted(records, "record")}`,
      where.length > 0 && [" for ", joined(where, ", ")],
      records > 0 && (unchanged ? ", imported before" : ", now imported"),
      skipped ? `. ${counted(skipped, "line")} could not be read.` : ".",
    ),
    skipped > 0 && panel({ title: "Lines left out", note }, pagedTable(`bad-${name}`, columns, bad_lines, 5)),
  ];
}

function filesTable(files) {
  if (!files.length) return empty("None yet.");
  const columns = [
    { title: "File", class: "reason", cell: (it) => [h("code", it.name), h("span.below", it.origin)] },
    { title: "Device", class: "nowrap", cell: (it) => h("a", { href: link("problems", { device: it.device, library: "miopen" }) }, it.device) },
    { title: "Kind", class: "wide nowrap", cell: (it) => `${it.is_user ? "user" : "system"} ${it.kind}-db` },
    { title: "MIOpen", class: "wide nowrap muted", cell: (it) => it.version || "–" },
    { title: "Records", class: "number", cell: (it) => count(it.records) },
    { title: "Imported", class: "number wide", cell: (it) => when(it.imported_at) },
  ];
  return pagedTable("files", columns, files.toReversed(), 20);
}
