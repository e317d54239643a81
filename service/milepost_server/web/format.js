// Numbers and times as people read them.

import { serviceSecs } from "./api.js";

export const NOTHING = "–";

const WHOLE = new Intl.NumberFormat("en");
// This many digits tell any two doubles apart.
const MOST_DIGITS = 17;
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

// For a value that stands alone: the shortest text that reads back as the same number.
export function exact(given) {
  const isPlain = typeof given === "bigint" || Number.isFinite(given);
  return isPlain ? String(given).replace("e+", "e") : number(given);
}

// A formatter for a column, with enough digits to tell its values apart. No fraction reads as a whole number.
export function distinct(numbers) {
  const values = [...new Set(numbers)].filter(Number.isFinite).sort((a, b) => a - b);
  const alike = (digits) =>
    values.some((value, index) => index && number(value, digits) === number(values[index - 1], digits));
  let shared = 4;
  while (shared < MOST_DIGITS && alike(shared)) shared++;
  return (given) => {
    if (!Number.isFinite(given) || Number.isSafeInteger(given)) return exact(given);
    let digits = shared;
    while (digits < MOST_DIGITS && Math.abs(given) < 1000 && Number.isInteger(+number(given, digits)))
      digits++;
    return digits < MOST_DIGITS ? number(given, digits) : exact(given);
  };
}

export function bytes(value) {
  if (value == null) return NOTHING;
  // The factor makes 999,960 bytes read as 1.0 MB, and not as 1000.0 kB.
  const power = Math.min(Math.floor(Math.log10(Math.max(value * 1.00005, 1)) / 3), 5);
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

// A message may begin with the name of a run, a metric or a field, whose case must stay.
const OPENING = /^(an?|the|there|this|that|it|its|no|something|project|retention|give|say|send|sign|ask) /;

export function sentence(text) {
  const opened = OPENING.test(text) ? text[0].toUpperCase() + text.slice(1) : text;
  return /[.!?]$/.test(opened) ? opened : `${opened}.`;
}

export const listed = (items) => new Intl.ListFormat("en-GB").format(items);

// A terminal's escape sequences: colours and cursor moves, titles and links, and character sets.
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are what is to be removed
const ESCAPES = /(\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|\x1b[ -/]*[0-~]/g;

export const withoutEscapes = (text) => text.replace(ESCAPES, "");

// JSON.stringify refuses the big integers that a seed may be.
function json(value) {
  if (typeof value === "bigint") return String(value);
  if (Array.isArray(value)) return `[${value.map(json).join(", ")}]`;
  if (!value || typeof value !== "object") return JSON.stringify(value);
  const members = Object.entries(value).map(([key, each]) => `${json(key)}: ${json(each)}`);
  return `{${members.join(", ")}}`;
}

// A nested document as pairs of a dotted key and its value in text.
export function flatten(document, prefix = "") {
  return Object.entries(document).flatMap(([key, value]) => {
    const nested = value && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length;
    if (nested) return flatten(value, `${prefix}${key}.`);
    return [[prefix + key, typeof value === "string" ? value : json(value)]];
  });
}
