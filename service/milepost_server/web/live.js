// Keeps what is on the screen current, and says so when it cannot.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

const RETRY_MS = 3000;

const troubles = new Map();
const retrying = new WeakSet();

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// What is slow to load is loaded seldom, so that an open page cannot keep the service busy.
const rest = (ms, started) => sleep(Math.min(Math.max(ms, 8 * (performance.now() - started)), 60_000));

// Runs `load` now, unless it has `loaded`, and whenever `stamp` gives something new, until the page is left.
export async function follow({ signal }, load, stamp, { loaded = false } = {}) {
  let seen = loaded ? stamp() : undefined;
  while (!signal.aborted) {
    const [now, started] = [stamp(), performance.now()];
    if (seen === undefined || (now !== seen && !document.hidden)) {
      const done = await once({ signal }, load);
      seen = done ? now : NaN;
      await rest(done ? 1000 : RETRY_MS, started);
    } else await sleep(200);
  }
}

export function every(secs) {
  const start = performance.now();
  return () => Math.floor((performance.now() - start) / 1000 / secs);
}

// Whether `load` worked. If not, the reason shows until it next does. A read of a page's `view` that an outage
// stopped is repeated until it works. An action, which passes only a signal, is left for the visitor to repeat.
export async function attempt(view, load) {
  const done = await once(view, load);
  if (view.get && !done && !retrying.has(load)) retry(view, load);
  return done;
}

async function once({ signal }, load) {
  try {
    await load();
    troubles.delete(load);
  } catch (error) {
    if (signal.aborted) return false;
    if (error.status === 401) dispatchEvent(new CustomEvent("signedout", { detail: error.message }));
    else if (!("status" in error)) console.error(error);
    troubles.set(load, error);
  }
  showTroubles();
  return !troubles.has(load);
}

async function retry(view, load) {
  const isDue = () => !view.signal.aborted && troubles.has(load) && isOutage(troubles.get(load));
  retrying.add(load);
  await sleep(RETRY_MS);
  while (isDue()) {
    const started = performance.now();
    if (!(await once(view, load))) await rest(RETRY_MS, started);
  }
  retrying.delete(load);
}

export const isOutage = (error) => "status" in error && !(error.status < 500 && error.status !== 429);

export function forgetTroubles() {
  troubles.clear();
  showTroubles();
}

function showTroubles() {
  const texts = [...new Set([...troubles.values()].map(({ message }) => message))];
  fill(
    document.getElementById("trouble"),
    texts.map((text) => h("p", sentence(text))),
  );
}
