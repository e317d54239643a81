// Numbers and times as people read them.

import { serviceSecs } from "./api.js";

export const NOTHING = "–";

const WHOLE = new Intl.NumberFormat("en");
const AGES = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

export const count = (value) => (value == null ? NOTHING : WHOLE.format(value));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

// The API sends what is not finite as a string.
export function number(given, digits = 4) {
  if (given == null) return NOTHING;
  const value = Number(given);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const size = Math.abs(value);
  if (size >= 1e6 || (size < 1e-3 && size > 0)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

export function bytes(value) {
  if (value == null) return NOTHING;
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 5);
  return power ? `${(value / 1000 ** power).toFixed(1)} ${" kMGTP"[power]}B` : `${value} B`;
}

export function saving(stored, logical) {
  return stored < logical ? `${Math.floor(100 * (1 - stored / logical))}%` : NOTHING;
}

export function age(secs) {
  const elapsed = serviceSecs() - secs;
  const unit = AGES.find(([, length]) => elapsed >= length);
  return unit ? `${Math.floor(elapsed / unit[1])} ${unit[0]} ago` : "just now";
}

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

// A job gives its own timestamps, and one in the wrong unit may lie beyond any date.
export const moment = (secs) => MOMENT.format(Math.min(secs * 1000, 8e15));

export const shape = (sizes) => (sizes.length ? sizes.join(" × ") : "scalar");

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

// A nested document as pairs of a dotted key and its value in text.
export function flatten(document, prefix = "") {
  return Object.entries(document).flatMap(([key, value]) => {
    const nested = value && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length;
    if (nested) return flatten(value, `${prefix}${key}.`);
    return [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]];
  });
}
