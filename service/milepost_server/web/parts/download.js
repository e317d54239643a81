// Links that download, and that say what failed. A plain link would fail with no word on the page.

import { Problem } from "../api.js";
import { h } from "../dom.js";
import { bytes } from "../format.js";
import { attempt } from "../live.js";

// Up to this size the page receives the file, and so sees every failure. The browser streams a larger one.
const RECEIVED_BYTES = 256e6;

export function downloadLink(selector, href, label, what) {
  const element = h(selector, { href, download: true, onclick }, label);

  function onclick(event) {
    event.preventDefault();
    // It goes on after the page is left.
    if (element.ariaBusy !== "true") attempt(new AbortController(), run);
  }

  async function run() {
    element.ariaBusy = "true";
    try {
      await download(href);
    } catch (error) {
      throw new Problem(`the download of ${what} failed: ${error.message}`, error.status);
    } finally {
      element.ariaBusy = null;
    }
  }

  return element;
}

async function download(href) {
  const response = await open(href);
  const size = Number(response.headers.get("Content-Length"));
  if (!size || size > RECEIVED_BYTES) {
    await response.body.cancel();
    return h("a", { href, download: true }).click();
  }
  const file = await response.blob().catch(() => {
    throw new Error(`it broke off before all ${bytes(size)} had come. The service's log has the cause`);
  });
  const name = decodeURIComponent(response.headers.get("Content-Disposition").split("UTF-8''")[1]);
  const local = URL.createObjectURL(file);
  h("a", { href: local, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(local), 60_000);
}

async function open(href) {
  const response = await fetch(href, { cache: "no-store" }).catch(() => {
    throw new Error("the service cannot be reached");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `the answer was ${response.status}` }));
  throw new Problem(detail, response.status);
}
