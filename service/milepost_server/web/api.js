// Calls to the service. Every URL is relative, so that any path prefix works.

export class Problem extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// A template tag that escapes what is put in.
export function url(texts, ...values) {
  return String.raw({ raw: texts }, ...values.map(encodeURIComponent));
}

// Where a run's routes are: those of the API, and those that only this page uses.
export function runRoutes(project, run) {
  const path = url`/projects/${project}/runs/${run}`;
  return { v1: `v1${path}`, ui: `ui${path}` };
}

// How far the service's clock is ahead of this browser's, in milliseconds.
let skew = 0;

export const serviceSecs = () => (Date.now() + skew) / 1000;

// An integer that a double would round, such as a seed, becomes a BigInt.
function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source)
      ? BigInt(source)
      : value,
  );
}

// A list in `query` repeats its parameter. A `token` is used in place of the session.
export async function call(method, path, { query = {}, body, signal, token } = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []].flat().map((each) => [name, each]),
  );
  const search = String(new URLSearchParams(pairs));
  let response, text;
  try {
    response = await fetch(search ? `${path}?${search}` : path, {
      method,
      signal,
      cache: "no-store",
      headers: {
        "Milepost-Page": "1",
        "Content-Type": "application/json",
        ...(token && { Authorization: `Bearer ${token}` }),
      },
      body: JSON.stringify(body),
    });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new Problem("the service cannot be reached");
  }
  skew = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  if (response.ok) return text ? parse(text) : null;
  if (response.headers.get("Content-Type") !== "application/problem+json") {
    throw new Problem(`something between here and the service answered ${response.status}`);
  }
  const { detail, code } = JSON.parse(text);
  throw new Problem(detail, response.status, code);
}

export const everything = async (get, path) => (await Array.fromAsync(pages(get, path))).flat();

// Each page of a list, a short one first so that there is soon something to show.
export async function* pages(get, path, query = {}) {
  let cursor = null;
  do {
    const page = await get(path, { ...query, cursor, limit: cursor ? 1000 : 100 });
    cursor = page.next;
    yield page.items;
  } while (cursor);
}
