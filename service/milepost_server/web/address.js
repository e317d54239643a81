// The page's place, kept after the # so that it can be shared, and so that the service needs no route for it.

export function link(parts, query = []) {
  const search = String(new URLSearchParams(query));
  return `#/${parts.map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

export function here() {
  const [, path, search = ""] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  return { parts: path.split("/").filter(Boolean).map(decode), query: new URLSearchParams(search) };
}

// Notes a filter or a zoom, with no new entry in the history. An empty value removes it.
export function remember(values) {
  const { parts, query } = here();
  for (const [name, value] of Object.entries(values)) {
    if (value == null || value === "") query.delete(name);
    else query.set(name, value);
  }
  history.replaceState(null, "", link(parts, query));
}

export function redraw() {
  dispatchEvent(new Event("hashchange"));
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
