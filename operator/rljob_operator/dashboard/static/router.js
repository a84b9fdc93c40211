// The address holds the page and its filters, so that any view can be bookmarked or sent.
import { useEffect, useState } from "./vendor/htm-preact.js";

function read() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const query = new URLSearchParams(search);
  try {
    return { parts: path.split("/").map(decodeURIComponent), query };
  } catch {
    return { parts: [], query };
  }
}

export function useRoute() {
  const [route, setRoute] = useState(read);
  useEffect(() => {
    const update = () => setRoute(read());
    addEventListener("hashchange", update);
    update();
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}

export const getQuery = (name) => read().query.getAll(name);

/** Sets one parameter, to any number of values, without adding to the browser's history. */
export function setQuery(name, ...values) {
  const { query } = read();
  query.delete(name);
  for (const value of values) if (value !== "" && value != null) query.append(name, value);
  history.replaceState(history.state, "", `${location.hash.split("?")[0] || "#/"}${query.size ? `?${query}` : ""}`);
  dispatchEvent(new Event("hashchange"));
}

/** What a page keeps with its place in the browser's history, for when Back leads there again. */
export const remembered = () => history.state ?? {};
export const remember = (state) => history.replaceState({ ...history.state, ...state }, "");

export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · RLJob`;
  }, [title]);
}
