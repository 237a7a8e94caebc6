// Uploading MIOpen's databases, and the files imported so far.

import { link } from "../address.js";
import { fill, h, joined } from "../dom.js";
import { bytes, count, counted, sentence } from "../format.js";
import { action, checkbox, field, form, input, valuesOf } from "../parts/forms.js";
import { empty, errorNotice, heading, notice, panel, tag } from "../parts/frame.js";
import { when } from "../parts/labels.js";
import { pagedTable } from "../parts/table.js";

/** Uploads outlive a visit to the page, so their reports do too. */
const reports = h("div.stack", { "aria-live": "polite" });
const failureElsewhere = h("div.stack");
let lastUpload = Promise.resolve();
let waiting = 0;
let showFiles;

addEventListener("beforeunload", (event) => waiting && event.preventDefault());

export async function render({ api, access }) {
  const [list, outlet, removals] = [h("div.paged"), h("div.stack"), h("div.stack", { "aria-live": "polite" })];
  const update = async () => fill(list, filesTable((await api.get("miopen/files")).files, removeButton));
  const removeButton = (file) => {
    const remove = async () => {
      await api.post(`miopen/files/${file.id}/remove`, {});
      fill(removals, notice("good", file.name, "was removed, with its records."));
      await update();
    };
    return confirmed(action("Remove", { access, outlet: removals }, remove), file);
  };
  await update();
  showFiles = () => update().catch((error) => fill(outlet, errorNotice(error)));
  failureElsewhere.remove();

  const picker = input("files", { type: "file", multiple: true, required: true, "aria-label": "Files to import" });
  const upload = async () => {
    if (!fields.reportValidity()) return;
    const { origin, device, miopen_version, overrule } = valuesOf(fields);
    const files = [...picker.files];
    const refused = await send(api, files, { origin, device, miopen_version, overrule: String(Boolean(overrule)) });
    // What was typed for these files must not refile the next ones. Only the refused stay chosen, to be tried again.
    fields.elements.overrule.checked = false;
    if (!refused.length) fields.elements.device.value = fields.elements.miopen_version.value = "";
    if (files.every((file, index) => file === picker.files[index])) picker.files = fileList(refused);
  };
  const button = action("Import", { access, outlet, class: "primary" }, upload);
  const fields = form(
    () => button.click(),
    dropZone(picker),
    h(
      "div.fields.roomy",
      field("Origin", input("origin", { maxlength: 300, placeholder: "their machine" })),
      field("Device", input("device", { maxlength: 300, placeholder: "where a name tells none" })),
      field("MIOpen version", input("miopen_version", { maxlength: 300, placeholder: "where a name tells none" })),
    ),
    checkbox("overrule", "Overrule what the names tell"),
    h("div.row.apart", h("span.muted", "A later state of a file replaces the earlier. An origin keeps machines apart for certain."), button),
  );
  return [
    heading("Import", "MIOpen's find-dbs and perf-dbs, or results that another hipfind exported."),
    panel(null, fields),
    outlet,
    reports,
    removals,
    panel("Imported MIOpen files", list),
  ];
}

/** Uploads the files one at a time, after any that are under way. Resolves to those that were refused. */
async function send(api, files, params) {
  if (!waiting) fill(reports);
  const refused = [];
  for (const file of files) {
    const place = reports.appendChild(h("div.stack", notice("info", file.name, "waits for its turn.")));
    waiting += 1;
    lastUpload = lastUpload.then(async () => {
      fill(place, notice("info", file.name, `is being imported (${bytes(file.size)})…`));
      try {
        const facts = { name: file.name, modified_at: Math.max(file.lastModified, 0) / 1000 };
        fill(place, outcome(await api.upload("import", { ...params, ...facts }, file)));
      } catch (error) {
        refused.push(file);
        const isNamed = error.message.startsWith(file.name);
        fill(place, errorNotice(Object.assign(error, { message: isNamed ? error.message : `${file.name}: ${error.message}` })));
        if (!reports.isConnected) tellElsewhere();
      }
      waiting -= 1;
      await showFiles();
    });
  }
  await lastUpload;
  return refused;
}

/** Shows above whichever page is open that an upload has failed. */
function tellElsewhere() {
  const why = h("a", { href: link("import") }, "See why");
  document.querySelector("main").before(fill(failureElsewhere, notice("bad", "An import failed.", why)));
}

function fileList(files) {
  const transfer = new DataTransfer();
  files.forEach((file) => transfer.items.add(file));
  return transfer.files;
}

/** A button that asks first, and then gives way to the one that does the work. */
function confirmed(button, file) {
  const box = h("div.row");
  const offer = () => fill(box, button.disabled ? button : h("button", { type: "button", title: `Remove ${file.name}`, onclick: ask }, "Remove…"));
  const ask = () => {
    // Keep takes the first button's place, so a double click removes nothing.
    fill(box, h("button", { type: "button", onclick: () => offer().firstChild.focus() }, "Keep"), button);
    box.firstChild.focus();
  };
  return offer();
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
    h("span.muted", ".fdb.txt, .ufdb.txt, .udb.txt, .db or .jsonl, plain or compressed. Yours are in ~/.config/miopen."),
    picker,
  );
  return zone;
}

function outcome({ name, kind, records, unchanged, devices, notes, skipped, bad_lines }) {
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
    notes.map((text) => notice("info", null, sentence(text))),
    skipped > 0 && panel({ title: "Lines left out", note }, pagedTable(`bad-${name}`, columns, bad_lines, 5)),
  ];
}

const unfinished = () => tag("unfinished", "warn", "It is under way, or was interrupted. Import it again, or remove it.");

function filesTable(files, removeButton) {
  if (!files.length) return empty("None yet.");
  const columns = [
    { title: "File", class: "reason", cell: (it) => [h("code", it.name), h("span.below", it.origin)] },
    { title: "Device", class: "nowrap", cell: (it) => h("a", { href: link("problems", { device: it.device, library: "miopen" }) }, it.device) },
    { title: "Kind", class: "wide nowrap", cell: (it) => `${it.is_user ? "user" : "system"} ${it.kind}-db` },
    { title: "MIOpen", class: "wide nowrap muted", cell: (it) => it.version || "–" },
    { title: "Records", class: "number", cell: (it) => [count(it.records), !it.finished && h("span.below", unfinished())] },
    { title: "Imported", class: "number wide", cell: (it) => when(it.imported_at) },
    { title: "Remove", cell: removeButton },
  ];
  return pagedTable("files", columns, files.toReversed(), 20);
}
