// Uploading MIOpen's databases, and the files imported so far.

import { link } from "../address.js";
import { fill, h, joined } from "../dom.js";
import { bytes, count, counted, sentence } from "../format.js";
import { keep } from "../memory.js";
import { action, checkbox, field, form, input, valuesOf } from "../parts/forms.js";
import { empty, errorNotice, heading, notice, panel, tag } from "../parts/frame.js";
import { when } from "../parts/labels.js";
import { pagedTable } from "../parts/table.js";

const MOST_UPLOADS = 3;

export async function render({ api, access }) {
  const uploads = keep("uploads", (signedOut) => new Uploads(signedOut));
  const [list, outlet, removals] = [h("div.paged"), h("div.stack"), h("div.stack", { "aria-live": "polite" })];
  const update = async () => fill(list, filesTable((await api.get("miopen/files")).files, removeButton));
  const removeButton = (file) => {
    const remove = async () => {
      await api.post(`miopen/files/${file.id}/remove`, {});
      uploads.clearReports();
      fill(removals, notice("good", file.name, "was removed, with its records."));
      await update();
    };
    return confirmed(action("Remove", { access, outlet: removals }, remove), file);
  };
  await update();
  uploads.visit(() => update().catch((error) => fill(outlet, errorNotice(error))));
  const fields = uploadForm({ access, outlet }, (files, params) => {
    fill(removals);
    return uploads.send(api, files, params);
  });
  return [
    heading("Import", "MIOpen's find-dbs and perf-dbs, or results that another hipfind exported."),
    panel(null, fields),
    outlet,
    uploads.reports,
    removals,
    panel("Imported MIOpen files", list),
  ];
}

/** What is typed holds for the chosen files alone. Refused files stay chosen, and a second try joins their upload. */
function uploadForm(buttonTerms, send) {
  const picker = input("files", { type: "file", multiple: true, required: true, "aria-label": "Files to import" });
  let secondTry;
  const startAfresh = () => {
    if (secondTry?.origin === fields.elements.origin.value) fields.elements.origin.value = "";
    secondTry = null;
  };
  picker.addEventListener("change", startAfresh);
  const submit = async () => {
    if (!fields.reportValidity()) return;
    const { origin, device, miopen_version, overrule } = valuesOf(fields);
    const files = [...picker.files];
    const upload = secondTry?.upload ?? (!origin && files.length > 1 ? newUploadName() : null);
    fields.reset();
    secondTry = null;
    const refused = await send(files, { origin, upload, device, miopen_version, overrule: String(Boolean(overrule)) });
    if (!refused.length || picker.files.length || !fields.isConnected) return;
    picker.files = fileList(refused);
    fields.elements.origin.value ||= origin ?? "";
    secondTry = { upload, origin };
  };
  const button = action("Import", { ...buttonTerms, class: "primary" }, submit);
  const advice = "Choose one machine's files together. With an origin, they replace that machine's earlier ones.";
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
    h("div.row.apart", h("span.muted", advice), button),
  );
  return fields;
}

const newUploadName = () => crypto.getRandomValues(new Uint32Array(1))[0].toString(16).padStart(8, "0");

/** Uploads outlive a visit to the page. Their reports stay until they have been seen, or the user signs out. */
class Uploads {
  reports = h("div.stack", { "aria-live": "polite" });
  #failureElsewhere = h("div.stack");
  #last = Promise.resolve();
  #waiting = 0;
  #isUnseen = false;
  #signedOut;
  #onImported;

  constructor(signedOut) {
    this.#signedOut = signedOut;
    signedOut.addEventListener("abort", () => this.#failureElsewhere.remove());
    addEventListener("beforeunload", (event) => this.#waiting && event.preventDefault(), { signal: signedOut });
  }

  visit(onImported) {
    this.#onImported = onImported;
    this.#failureElsewhere.remove();
    if (!this.#isUnseen && !this.reports.isConnected) this.clearReports();
    this.#isUnseen = false;
  }

  clearReports() {
    if (!this.#waiting) fill(this.reports);
  }

  /** Uploads the files one at a time, after any that are under way. Resolves to those that were refused. */
  async send(api, files, params) {
    this.clearReports();
    const refused = [];
    for (const file of files) {
      const place = this.reports.appendChild(h("div.stack", notice("info", file.name, "waits for its turn.")));
      this.#waiting += 1;
      this.#last = this.#last.then(async () => {
        if (this.#signedOut.aborted) return;
        if (!(await this.#sendOne(api, file, params, place))) refused.push(file);
        this.#waiting -= 1;
        this.#isUnseen ||= !this.reports.isConnected;
        await this.#onImported();
      });
    }
    await this.#last;
    return refused;
  }

  async #sendOne(api, file, params, place) {
    fill(place, notice("info", file.name, `is being imported (${bytes(file.size)})…`));
    try {
      const facts = { name: file.name, modified_at: Math.max(file.lastModified, 0) / 1000 };
      fill(place, outcome(await api.upload("import", { ...params, ...facts }, file)));
      return true;
    } catch (error) {
      const isNamed = error.message.startsWith(file.name);
      fill(place, errorNotice(Object.assign(error, { message: isNamed ? error.message : `${file.name}: ${error.message}` })));
      if (!this.reports.isConnected && !this.#signedOut.aborted) {
        const why = h("a", { href: link("import") }, "See why");
        document.querySelector("main").before(fill(this.#failureElsewhere, notice("bad", "An import failed.", why)));
      }
      return false;
    }
  }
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
    if (event.type !== "drop") return;
    picker.files = event.dataTransfer.files;
    picker.dispatchEvent(new Event("change"));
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
    notes.map((text) => notice("warn", null, sentence(text))),
    skipped > 0 && panel({ title: "Lines left out", note }, pagedTable(`bad-${name}`, columns, bad_lines, 5)),
  ];
}

const unfinished = () => tag("unfinished", "warn", "It is under way, or was interrupted. Import it again, or remove it.");

function filesTable(files, removeButton) {
  if (!files.length) return empty("None yet.");
  const columns = [
    { title: "File", class: "reason", cell: (it) => [h("code", it.name), h("span.below", [...new Set([...it.uploads, it.origin])].slice(-MOST_UPLOADS).join(", "))] },
    { title: "Device", class: "nowrap", cell: (it) => h("a", { href: link("problems", { device: it.device, library: "miopen" }) }, it.device) },
    { title: "Kind", class: "wide nowrap", cell: (it) => `${it.is_user ? "user" : "system"} ${it.kind}-db` },
    { title: "MIOpen", class: "wide nowrap muted", cell: (it) => it.version || "–" },
    { title: "Records", class: "number", cell: (it) => [count(it.records), !it.finished && h("span.below", unfinished())] },
    { title: "Imported", class: "number wide", cell: (it) => when(it.imported_at) },
    { title: "Remove", cell: removeButton },
  ];
  return pagedTable("files", columns, files.toReversed(), 20);
}
