// Several jobs' curves on one chart.
import { html, useEffect, useMemo, useState } from "./vendor/htm-preact.js";
import { jobLink, jobPath, useJobs, usePoll } from "./api.js";
import { COLOURS, Chart, ViewControls, useView } from "./chart.js";
import { count, number } from "./format.js";
import { Badge, Empty, Loaded, Message, REPLACED, settingsText } from "./parts.js";
import { lineOf } from "./readings.js";
import { getQuery, setQuery, useTitle } from "./router.js";

export const MAX_COMPARED = COLOURS;
const [MAX_SETTINGS, MAX_IN_LABEL] = [8, 4];
export const jobKey = (job) => `${job.namespace}/${job.name}`;
export const compareLink = (keys) => `#/compare?${new URLSearchParams(keys.map((key) => ["job", key]))}`;
export const sweepLink = ({ sweep, stage, namespace }) => `#/compare?${new URLSearchParams({ sweep, ...(stage && { stage }), namespace })}`;

/** A folder's namespace may hold slashes, and a name never does. */
function idOf(key) {
  const slash = key.lastIndexOf("/");
  return { namespace: key.slice(0, Math.max(slash, 0)), name: key.slice(slash + 1) };
}

/** The address ties each job to the run that it first showed, as `run=KEY@RUN`. */
const runOf = (key) => getQuery("run").find((pin) => pin.slice(0, pin.lastIndexOf("@")) === key)?.slice(key.length + 1);

const score = (job) => job.reward ?? -(job.loss ?? Infinity);

/** The address names jobs, or else a sweep. Of one with too many runs, the best are drawn. */
function chosenKeys(query, runs) {
  if (query.has("job")) return [...new Set(query.getAll("job"))].slice(0, MAX_COMPARED);
  return runs.toSorted((a, b) => score(b) - score(a) || 0).slice(0, MAX_COMPARED).map(jobKey).sort();
}

function remove(key, keys) {
  setQuery("run", ...getQuery("run").filter((pin) => pin !== `${key}@${runOf(key)}`));
  setQuery("job", ...keys.filter((each) => each !== key));
  if (keys.length === 1) setQuery("sweep");
}

export function ComparePage({ query }) {
  useTitle("Compare");
  const view = useView(query);
  const sweep = query.get("sweep");
  const listed = useJobs([query.get("namespace"), ...query.getAll("job").map((key) => idOf(key).namespace)].filter(Boolean));
  const jobs = listed.data?.jobs ?? [];
  const runs = jobs.filter((job) => sweep && ["sweep", "stage", "namespace"].every((name) => !query.has(name) || job[name] === query.get(name)));
  const keys = chosenKeys(query, runs);
  const differences = usePoll(keys.length > 1 && `differences?${new URLSearchParams({ jobs: JSON.stringify(keys) })}`, 30000).data;
  const varied = [...new Set(Object.values(differences ?? {}).flatMap(Object.keys))];
  const columns = varied.slice(0, MAX_SETTINGS);
  const [loaded, setLoaded] = useState({});
  const all = keys.map((key) => loaded[key]?.history?.curves);
  const metrics = [...new Set(all.flatMap((curves) => Object.keys(curves?.series ?? {})))].sort();
  const metric = query.get("metric") ?? ["reward", "loss"].find((name) => metrics.includes(name)) ?? metrics[0];
  const lines = useMemo(
    () => keys.flatMap((key, colour) => {
      const line = all[colour] && lineOf(all[colour], metric, labelOf(key, keys, varied.length <= MAX_IN_LABEL && differences));
      return line ? [{ ...line, colour, low: null, high: null }] : [];
    }),
    [loaded, metric, keys.join(), differences],
  );
  return html`
    <div class="heading">
      <h1>Compare${sweep && ` ${sweep}`}</h1>
      ${runs.length > keys.length && html`<a href="#/?${new URLSearchParams({ search: sweep })}">${keys.length} of its ${count(runs.length)} runs</a>`}
    </div>
    <div class="toolbar">
      <${AddJob} keys=${keys} jobs=${jobs} />
      ${metrics.length > 0 && html`
        <select aria-label="Metric" value=${metric} onChange=${(event) => setQuery("metric", event.target.value)}>
          ${metrics.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
        </select>
        <${ViewControls} view=${view} />`}
      ${lines.some((line) => line.width > 1) && html`<small class="end">A long run's points are means of several steps</small>`}
    </div>
    ${keys.length === 0 && sweep && html`
      <${Loaded} poll=${listed}>${() => html`<${Empty} title="No runs of this sweep"><p>They appear here when they start.</p><//>`}<//>`}
    ${keys.length === 0 && !sweep && html`
      <${Empty} title="Choose jobs to compare"><p>Add them above, or tick them in <a href="#/">the list</a>.</p><//>`}
    ${keys.length > 0 && lines.length === 0 && html`
      <${Empty} title="No curves yet"><p>None of these jobs has logged ${metric ?? "a step"}.</p><//>`}
    ${lines.length > 0 && html`<${Chart} title=${metric} lines=${lines} view=${view} kind="tall named" />`}
    ${keys.length > 0 && html`
      <div class="card scrolls">
        <table class="compared">
          <thead>
            <tr>
              <th>Job</th>${columns.map((name) => html`<th>${name}</th>`)}<th>Phase</th><th class="figure">Step</th><th class="figure">Last</th>
              <th class="figure">Lowest</th><th class="figure">Highest</th><th><span class="unseen">Remove</span></th>
            </tr>
          </thead>
          <tbody>
            ${keys.map((key, colour) => html`
              <${Compared} key=${key} name=${key} colour=${colour} line=${lines.find((line) => line.colour === colour)}
                settings=${columns.map((name) => differences[key]?.[name])} onRemove=${() => remove(key, keys)}
                onLoad=${(job) => setLoaded((old) => ({ ...old, [key]: job }))} />`)}
          </tbody>
        </table>
      </div>`}
    ${varied.length > columns.length && html`<small>They also differ in ${varied.slice(MAX_SETTINGS).join(", ")}.</small>`}
    ${keys.map((key) => loaded[key]).filter((job) => job?.troubled).map((job) => html`
      <p class="cause ${job.phase === "Failed" ? "bad" : "waiting"}"><b>${job.name}</b> <strong>${job.reason}</strong> <${Message} text=${job.message} /></p>`)}`;
}

/** A line goes by its settings where those alone tell it from every other, and else by its name. */
function labelOf(key, keys, differences) {
  const texts = keys.map((each) => settingsText(differences?.[each]));
  if (texts.every(Boolean) && new Set(texts).size === keys.length) return settingsText(differences[key]);
  return keys.some((other) => other !== key && idOf(other).name === idOf(key).name) ? key : idOf(key).name;
}

function AddJob({ keys, jobs }) {
  const others = new Map(jobs.filter((job) => !keys.includes(jobKey(job))).map((job) => [jobKey(job), settingsText(job.settings)]));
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
        ${[...others].sort().map(([key, settings]) => html`<option key=${key} value=${key}>${`${key} ${settings}`.trim()}</option>`)}
      </select>
      <button disabled=${keys.length >= MAX_COMPARED}>Add</button>
    </form>`;
}

function Compared({ name: key, colour, line, settings, onRemove, onLoad }) {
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
      ${settings.map((value) => html`<td class="setting">${value}</td>`)}
      <td>${job ? html`<${Badge} state=${job.state} />` : data ? REPLACED : error?.message}</td>
      <td class="figure">${count(lastStep)}</td>
      <td class="figure">${number(last)}${step < lastStep && html` <small>at step ${count(step)}</small>`}</td>
      ${[low, high].map((value) => html`<td class="figure">${number(value)}</td>`)}
      <td class="figure"><button class="quiet" aria-label="Remove ${id.name}" onClick=${onRemove}>Remove</button></td>
    </tr>`;
}
