// Several jobs' curves on one chart.
import { html, useEffect, useMemo, useState } from "./vendor/htm-preact.js";
import { jobLink, jobPath, useJobs, usePoll } from "./api.js";
import { COLOURS, Chart, ViewControls, useView } from "./chart.js";
import { count, number } from "./format.js";
import { Badge, Empty, REPLACED } from "./parts.js";
import { lineOf } from "./readings.js";
import { getQuery, setQuery, useTitle } from "./router.js";

export const MAX_COMPARED = COLOURS;
export const jobKey = (job) => `${job.namespace}/${job.name}`;
export const compareLink = (keys) => `#/compare?${new URLSearchParams(keys.map((key) => ["job", key]))}`;

/** A folder's namespace may hold slashes, and a name never does. */
function idOf(key) {
  const slash = key.lastIndexOf("/");
  return { namespace: key.slice(0, Math.max(slash, 0)), name: key.slice(slash + 1) };
}

/** The address ties each job to the run that it first showed, as `run=KEY@RUN`. */
const runOf = (key) => getQuery("run").find((pin) => pin.slice(0, pin.lastIndexOf("@")) === key)?.slice(key.length + 1);

function remove(key) {
  setQuery("run", ...getQuery("run").filter((pin) => pin !== `${key}@${runOf(key)}`));
  setQuery("job", ...getQuery("job").filter((each) => each !== key));
}

export function ComparePage({ query }) {
  useTitle("Compare");
  const view = useView();
  const keys = [...new Set(query.getAll("job"))].slice(0, MAX_COMPARED);
  const [loaded, setLoaded] = useState({});
  const all = keys.map((key) => loaded[key]?.history?.curves);
  const metrics = [...new Set(all.flatMap((curves) => Object.keys(curves?.series ?? {})))].sort();
  const metric = query.get("metric") ?? ["reward", "loss"].find((name) => metrics.includes(name)) ?? metrics[0];
  const lines = useMemo(
    () => keys.flatMap((key, colour) => {
      const { name } = idOf(key);
      const shared = keys.some((other) => other !== key && idOf(other).name === name);
      const line = all[colour] && lineOf(all[colour], metric, shared ? key : name);
      return line ? [{ ...line, colour, low: null, high: null }] : [];
    }),
    [loaded, metric, keys.join()],
  );
  return html`
    <div class="heading"><h1>Compare</h1></div>
    <div class="toolbar">
      <${AddJob} keys=${keys} />
      ${metrics.length > 0 && html`
        <select aria-label="Metric" value=${metric} onChange=${(event) => setQuery("metric", event.target.value)}>
          ${metrics.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
        </select>
        <${ViewControls} view=${view} />`}
      ${lines.some((line) => line.width > 1) && html`<small class="end">A long run's points are means of several steps</small>`}
    </div>
    ${keys.length === 0 && html`
      <${Empty} title="Choose jobs to compare"><p>Add them above, or tick them in <a href="#/">the list</a>.</p><//>`}
    ${keys.length > 0 && lines.length === 0 && html`
      <${Empty} title="No curves yet"><p>None of these jobs has logged ${metric ?? "a step"}.</p><//>`}
    ${lines.length > 0 && html`<${Chart} title=${metric} lines=${lines} view=${view} kind="tall named" />`}
    ${keys.length > 0 && html`
      <div class="card scrolls">
        <table>
          <thead>
            <tr>
              <th>Job</th><th>Phase</th><th class="figure">Step</th><th class="figure">Last</th>
              <th class="figure">Lowest</th><th class="figure">Highest</th><th><span class="unseen">Remove</span></th>
            </tr>
          </thead>
          <tbody>
            ${keys.map((key, colour) => html`
              <${Compared} key=${key} name=${key} colour=${colour} line=${lines.find((line) => line.colour === colour)}
                onLoad=${(job) => setLoaded((old) => ({ ...old, [key]: job }))} />`)}
          </tbody>
        </table>
      </div>`}`;
}

function AddJob({ keys }) {
  const others = (useJobs(keys.map((key) => idOf(key).namespace)).data?.jobs ?? []).map(jobKey).filter((key) => !keys.includes(key));
  const add = (event) => {
    event.preventDefault();
    const key = event.target.elements.job.value;
    if (key) setQuery("job", ...keys, key);
    event.target.reset();
  };
  return html`
    <form class="inline" onSubmit=${add}>
      <select name="job" aria-label="Another job">
        <option value="">Choose a job…</option>
        ${others.sort().map((key) => html`<option key=${key} value=${key}>${key}</option>`)}
      </select>
      <button disabled=${keys.length >= MAX_COMPARED}>Add</button>
    </form>`;
}

function Compared({ name: key, colour, line, onLoad }) {
  const id = idOf(key);
  const { data, error } = usePoll(jobPath(id), 5000);
  const run = runOf(key) ?? data?.run;
  const job = data?.run === run ? data : undefined;
  useEffect(() => {
    if (job && !runOf(key)) setQuery("run", ...getQuery("run"), `${key}@${run}`);
    onLoad(job);
  }, [job]);
  const [{ step, last } = {}, { low, high } = {}] = [line?.figures, line?.extremes];
  const lastStep = line?.points.at(-1) ?? job?.step;
  return html`
    <tr>
      <th scope="row">
        <i class="line-${colour}" /><a href=${jobLink({ ...id, run: run ?? "" })}>${id.name}</a> <span class="muted">${id.namespace}</span>
      </th>
      <td>${job ? html`<${Badge} state=${job.state} />` : data ? REPLACED : error?.message}</td>
      <td class="figure">${count(lastStep)}</td>
      <td class="figure">${number(last)}${step < lastStep && html` <small>at step ${count(step)}</small>`}</td>
      ${[low, high].map((value) => html`<td class="figure">${number(value)}</td>`)}
      <td class="figure"><button class="quiet" aria-label="Remove ${id.name}" onClick=${() => remove(key)}>Remove</button></td>
    </tr>`;
}
