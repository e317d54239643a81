// Builds and replaces elements. A string only ever becomes text.

const FOCUSABLE = "a, button, input, select";

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

// `h("a.button", { href, onclick }, ...children)`. The attributes may be left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The content security policy refuses the style attribute, but not its properties.
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

// A live page redraws often. What has not changed stays, with any selection in it, and so does the focus.
export function fill(parent, ...children) {
  const fresh = [...h("div", children).childNodes];
  const old = parent.childNodes;
  if (fresh.length === old.length && fresh.every((node, index) => node.isEqualNode(old[index]))) return;
  keepingFocus(parent, () => parent.replaceChildren(...fresh));
}

// Makes these the parent's children. Those that it has already are not touched, unless their order changes.
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

export function keepingFocus(parent, change) {
  const focused = parent.contains(document.activeElement) && identity(document.activeElement);
  change();
  if (!focused || parent.contains(document.activeElement)) return;
  [...parent.querySelectorAll(FOCUSABLE)]
    .find((each) => identity(each) === focused)
    ?.focus({ preventScroll: true });
}

function identity(element) {
  return [
    element.tagName,
    element.getAttribute("href"),
    element.getAttribute("aria-label") ?? element.textContent,
  ].join();
}
