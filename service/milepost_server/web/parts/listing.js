// A table of a whole list of the service, which it keeps current.

import { everything } from "../api.js";
import { every, follow } from "../live.js";
import { table } from "./table.js";

export async function listing(view, route, options) {
  const list = table(options);
  const load = async () => list.show(await everything(view.get, route));
  await load();
  follow(view, load, every(5), { loaded: true });
  return list.element;
}
