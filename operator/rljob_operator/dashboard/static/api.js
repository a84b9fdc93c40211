// Talking to the server, and the little that the browser remembers.
import { useCallback, useEffect, useState } from "./vendor/htm-preact.js";

const POLL_MS = 3000;

// For this tab only. A cookie would also go to every other port of the same host.
export const token = {
  get: () => sessionStorage.getItem("token"),
  set(value) {
    if (value) sessionStorage.setItem("token", value);
    else sessionStorage.removeItem("token");
  },
};

export const jobPath = (job) => `jobs/${encodeURIComponent(job.namespace)}/${encodeURIComponent(job.name)}`;

/** The address of a job's page. `run` keeps it from ever showing a later job of the same name. */
export const jobLink = (job, tab = "", query = {}) =>
  `#/${jobPath(job)}${tab && `/${tab}`}?${new URLSearchParams({ run: job.run, ...query })}`;

export async function request(path, { body, tag, signal } = {}) {
  const headers = {
    ...(token.get() && { Authorization: `Bearer ${token.get()}` }),
    ...(body && { "Content-Type": "application/json" }),
    ...(tag && { "If-None-Match": tag }),
  };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const reply = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The dashboard's server does not answer.");
  });
  if (reply.status === 304) return { tag, unchanged: true };
  if (reply.ok) return { tag: reply.headers.get("ETag"), data: await reply.json() };
  const refusal = await reply.json().catch(() => ({ error: `The server answered ${reply.status}.` }));
  if (reply.status === 401 && path !== "viewer") dispatchEvent(new Event("unauthorized"));
  throw Object.assign(new Error(refusal.error), { status: reply.status });
}

/** Keeps what `path` answers up to date. Through an outage the last data stays, beside the error. */
export function usePoll(path, every = POLL_MS) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    if (!path) return;
    const stop = new AbortController();
    let timer, tag, asked;
    async function poll() {
      const start = performance.now();
      if (!document.hidden || !asked) {
        asked = true;
        const reply = await request(path, { tag, signal: stop.signal }).catch((error) => ({ error }));
        if (stop.signal.aborted) return;
        tag = reply.tag;
        const outage = reply.error && !(reply.error.status < 500);
        const kept = (old) => (outage && old.path === path ? old.data : undefined);
        if (!reply.unchanged) setState((old) => ({ path, data: reply.data ?? kept(old), error: reply.error }));
      }
      // A slow answer means a big cluster or a busy server, so it is asked less often.
      timer = setTimeout(poll, Math.min(Math.max(every, 4 * (performance.now() - start)), 10 * every));
    }
    poll();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [path, every, round]);
  const reload = useCallback(() => setRound((count) => count + 1), []);
  return { ...(state.path === path ? state : { previous: state.data }), reload };
}

/** State that lasts between visits. */
export function useStored(key, initial) {
  const [value, setValue] = useState(() => {
    try {
      const stored = JSON.parse(localStorage.getItem(`rljob.${key}`));
      return stored?.constructor === initial.constructor ? stored : initial;
    } catch {
      return initial;
    }
  });
  const store = (next) => {
    localStorage.setItem(`rljob.${key}`, JSON.stringify(next));
    setValue(next);
  };
  return [value, store];
}

/** The jobs, from the whole cluster or else from the namespaces that the viewer, or the address, has named. */
export function useJobs(linked = []) {
  const [named, setNamed] = useStored("namespaces", []);
  const poll = usePoll(`jobs?${new URLSearchParams({ namespaces: [...new Set([...linked, ...named])].sort() })}`);
  const found = linked.filter((name) => poll.data?.namespaces?.includes(name) && !named.includes(name));
  useEffect(() => {
    if (found.length) setNamed([...named, ...found]);
  }, [found.join()]);
  return { ...poll, data: poll.data ?? poll.previous, named, setNamed };
}
