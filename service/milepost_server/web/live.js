// Keeps what is on the screen current, and says so when it cannot.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

const troubles = new Map();

// Runs `load` now, unless it has `loaded`, and whenever `stamp` gives something new, until the page is left.
export async function follow({ signal }, load, stamp, { loaded = false } = {}) {
  let seen = loaded ? stamp() : undefined;
  while (!signal.aborted) {
    const [now, started] = [stamp(), performance.now()];
    let pause = 200;
    if (seen === undefined || (now !== seen && !document.hidden)) {
      const done = await attempt({ signal }, load);
      seen = done ? now : NaN;
      // What is slow to load is loaded seldom, so that an open page cannot keep the service busy.
      pause = Math.max(done ? 1000 : 3000, 8 * (performance.now() - started));
    }
    await new Promise((resolve) => setTimeout(resolve, Math.min(pause, 60_000)));
  }
}

export function every(secs) {
  const start = performance.now();
  return () => Math.floor((performance.now() - start) / 1000 / secs);
}

// Whether `load` worked. If not, the reason shows until it next does.
export async function attempt({ signal }, load) {
  try {
    await load();
    troubles.delete(load);
  } catch (error) {
    if (signal.aborted) return false;
    if (error.status === 401) dispatchEvent(new CustomEvent("signedout", { detail: error.message }));
    else if (!("status" in error)) console.error(error);
    troubles.set(load, error.message);
  }
  showTroubles();
  return !troubles.has(load);
}

export function forgetTroubles() {
  troubles.clear();
  showTroubles();
}

function showTroubles() {
  const texts = [...new Set(troubles.values())];
  fill(
    document.getElementById("trouble"),
    texts.map((text) => h("p", sentence(text))),
  );
}
