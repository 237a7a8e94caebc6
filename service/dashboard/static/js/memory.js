// What Back brings back: each history entry's scroll position and fields, and whatever its page chose to keep.

const MOST_ENTRIES = 30;
/** A search box shows what the address holds, and a token must not linger. */
const FIELDS = "form [id]:is(input, select, textarea):not([type=search], [type=password])";

const entries = new Map();
const shared = new Map();
let user = new AbortController();

/** The memory of the history entry that the tab is on. `kept` is for the page. */
export function currentEntry() {
  if (!history.state?.entry) history.replaceState({ entry: `${Date.now()}-${Math.random()}` }, "");
  const id = history.state.entry;
  const entry = entries.get(id) ?? { kept: {}, fields: [], scroll: null };
  entries.delete(id);
  entries.set(id, entry);
  if (entries.size > MOST_ENTRIES) entries.delete(entries.keys().next().value);
  return entry;
}

/** Notes how the page in `main` is being left. */
export function leave(entry, main) {
  entry.fields = [...main.querySelectorAll(FIELDS)];
  entry.scroll = scrollY;
}

/** Gives a page that was built again what its fields held. */
export function refill(entry, main) {
  const fields = new Map([...main.querySelectorAll(FIELDS)].map((field) => [field.id, field]));
  for (const old of entry.fields) {
    const field = fields.get(old.id);
    if (!field || field === old) continue;
    if (old.type === "file") field.files = old.files;
    else if (old.type === "checkbox") field.checked = old.checked;
    else if (!field.options || [...field.options].some((option) => option.value === old.value)) field.value = old.value;
  }
}

/** One value for all visits, which `build` makes on the first. It is given a signal that tells of signing out. */
export function keep(name, build) {
  if (!shared.has(name)) shared.set(name, build(user.signal));
  return shared.get(name);
}

export function forgetAll() {
  entries.clear();
  shared.clear();
  user.abort();
  user = new AbortController();
}
