// The page's place, kept after the # so that it can be shared, and so that the service needs no route for it.

const pathOf = (parts) => parts.map(encodeURIComponent).join("/");

// How each page of the present run was left, by its path. The history's entry keeps this through a reload.
let views = new Map(history.state?.views);

// Without a query, a link to another page of the present run returns to it as it was left.
export function link(parts, query) {
  const path = pathOf(parts);
  const left = views.has(path) && path !== pathOf(here().parts) ? views.get(path) : "";
  const search = String(new URLSearchParams(query ?? left));
  return `#/${path}${search && `?${search}`}`;
}

export function here() {
  const [, path, search = ""] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  return { parts: path.split("/").filter(Boolean).map(decode), query: new URLSearchParams(search) };
}

// Notes a filter or a zoom, with no new entry in the history. An empty value removes it, and an array repeats it.
export function remember(values) {
  const { parts, query } = here();
  for (const [name, value] of Object.entries(values)) {
    if (Array.isArray(value)) {
      query.delete(name);
      for (const each of value) query.append(name, each);
    } else if (value == null || value === "") query.delete(name);
    else query.set(name, value);
  }
  history.replaceState(null, "", link(parts, query));
  keepView();
}

// Adds a value to those that the address has under a name, or takes it away.
export function rememberAmong(name, value, isAmong) {
  const others = here()
    .query.getAll(name)
    .filter((each) => each !== value);
  remember({ [name]: isAmong ? [...others, value] : others });
}

function keepView() {
  const { parts, query } = here();
  const run = `${pathOf(parts.slice(0, 2))}/`;
  views = new Map([...views].filter(([path]) => parts.length > 1 && `${path}/`.startsWith(run)));
  if (parts.length > 1) views.set(pathOf(parts), String(query));
  history.replaceState({ views }, "");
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

addEventListener("hashchange", keepView);
keepView();
