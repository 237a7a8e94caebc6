// Numbers as text. A missing value is a dash.

const NONE = "–";
const WHOLE = new Intl.NumberFormat("en");
const THREE_DIGITS = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const ROUND = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

function scaled(value, step, units, digits) {
  if (value == null) return NONE;
  let power = 0;
  while (power < units.length - 1 && value / step ** power >= 999.5) power += 1;
  return `${digits.format(value / step ** power)}\u00a0${units[power]}`;
}

const metric = (unit) => ["", "k", "M", "G", "T", "P"].map((prefix) => prefix + unit);

export const count = (value) => (value == null ? NONE : WHOLE.format(value));
export const counted = (value, noun, plural = `${noun}s`) => `${count(value)} ${value === 1 ? noun : plural}`;
export const round = (value) => ROUND.format(value);
export const duration = (us) => scaled(us, 1000, ["µs", "ms", "s"], THREE_DIGITS);
export const roundDuration = (us) => scaled(us, 1000, ["µs", "ms", "s"], ROUND);
export const bytes = (size) => (size === 0 ? "0" : scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"], ROUND));
export const amount = (value, unit) => scaled(value, 1000, metric(unit), ROUND);
export const rate = (work, us, unit) => scaled(work && us ? (work / us) * 1e6 : null, 1000, metric(`${unit}/s`), THREE_DIGITS);
export const ratio = (value) => (Number.isFinite(value) && value > 0 ? `${THREE_DIGITS.format(value)}×` : NONE);
export const error = (value) => (value == null ? NONE : value === 0 ? "0" : value.toExponential(1));
export const words = (name) => name.replaceAll("_", " ");
/** A leading name, such as a file's or a solver's, keeps its case. */
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + (/[.!?]$/.test(text) ? "" : ".");

/** It never rounds to all or nothing what is not. */
export function percent(share) {
  if (!Number.isFinite(share)) return NONE;
  if (share > 0 && share < 0.005) return "<1%";
  return share > 0.995 && share < 1 ? ">99%" : `${Math.round(share * 100)}%`;
}

export function seconds(value) {
  if (value < 60) return `${ROUND.format(Number(value.toFixed(1)))}\u00a0s`;
  const minutes = Math.floor(value / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(value % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const date = (unix) => new Date(unix * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function ago(unix) {
  const minutes = Math.floor((Date.now() / 1000 - unix) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
