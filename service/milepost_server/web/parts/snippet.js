// Code to copy.

import { h } from "../dom.js";

export const serviceUrl = () => (location.origin + location.pathname).replace(/\/$/, "");

export function snippet(title, text) {
  const code = h("pre", { tabindex: 0 }, text);
  const button = h("button.quiet", { "aria-label": `Copy: ${title}`, onclick: copy }, "Copy");

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page that is not on TLS or loopback has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }

  return h("figure.snippet", h("figcaption", title, button), code);
}
