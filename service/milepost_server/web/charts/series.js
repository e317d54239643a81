// Fetches the points of lines. The service thins a long range to its extremes, and gives a short one raw.

export const POINTS = 1500;

// Lines that come from the same records share one request for as long as the reader is kept.
export function reader({ get }, [from, to]) {
  const requests = new Map();

  return async function read({ route, field = "value", metric, attempt, first = 0, last = Infinity }) {
    const query = {
      name: metric,
      attempt,
      first_step: Math.max(from, first),
      last_step: Math.min(to, last),
      points: POINTS,
    };
    if (query.first_step > query.last_step) return [];
    const key = JSON.stringify([route, query]);
    if (!requests.has(key)) requests.set(key, get(route + (metric ? "/metrics/values" : "/steps"), query));
    const { items } = await requests.get(key).catch((error) => {
      // The next try must ask again.
      requests.delete(key);
      throw error;
    });
    return items
      .filter((item) => item[field] != null)
      .map((item) => ({ step: item.step, value: Number(item[field]) }));
  };
}

// A run's timeline, and the spans of its steps that were logged again.
export async function readTimeline({ get }, routes) {
  const [timeline, repeats] = await Promise.all([get(`${routes.ui}/timeline`), get(`${routes.ui}/repeats`)]);
  return { ...timeline, repeats };
}

export const repeatsOf = ({ repeats }, metric = null) =>
  repeats.find((each) => each.metric === metric)?.spans;

// The item whose step is closest, of items in order of step.
export function nearest(items, step, stepOf = (item) => item.step) {
  let [low, high] = [0, items.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (stepOf(items[middle]) <= step) low = middle;
    else high = middle;
  }
  return high > low && stepOf(items[high]) - step <= step - stepOf(items[low]) ? items[high] : items[low];
}
