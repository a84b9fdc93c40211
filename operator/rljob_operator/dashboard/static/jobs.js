// Every job that the viewer may see.
import { html, useEffect, useLayoutEffect, useRef, useState } from "./vendor/htm-preact.js";
import { jobLink, useJobs } from "./api.js";
import { MAX_COMPARED, compareLink, jobKey, sweepLink } from "./compare.js";
import { clock, count, duration, number, plural } from "./format.js";
import { Age, Badge, Empty, Loaded, Message, Notice, Progress, Sparkline, Stat, settingsText } from "./parts.js";
import { remember, remembered, setQuery, useTitle } from "./router.js";

const PAGE_SIZE = 50;
const STATES = ["Running", "Starting", "Restarting", "Pending", "Suspending", "Suspended", "Deleting", "Failed", "Succeeded", "Unknown"];

const sum = (jobs, value) => jobs.reduce((total, job) => total + value(job), 0);
const finished = (job) => job.phase === "Succeeded" || job.phase === "Failed";
const idleness = (job) => (finished(job) ? 2 : Number(job.state === "Suspended"));
const activeThenNewest = (a, b) =>
  idleness(a) - idleness(b) || Date.parse(b.created) - Date.parse(a.created) || a.name.localeCompare(b.name);

export function JobsPage({ query, viewer }) {
  useTitle("Jobs");
  const linked = query.get("namespace");
  const poll = useJobs(linked ? [linked] : []);
  return html`
    <div class="heading"><h1>Jobs</h1>${poll.data?.namespaces && html`<${Namespaces} poll=${poll} linked=${linked} />`}</div>
    <${Loaded} poll=${poll}>
      ${(data) => (data.jobs.length ? html`<${Jobs} jobs=${data.jobs} query=${query} viewer=${viewer} />` : nothing(data, viewer))}
    <//>`;
}

function nothing({ namespaces }, viewer) {
  if (namespaces?.length === 0) {
    return html`
      <${Empty} title="Name your namespace">
        <p>You may not list the whole cluster's jobs. Add a namespace in which you may read RLJobs.</p>
      <//>`;
  }
  return html`
    <${Empty} title="No jobs yet">
      <p>Start one, and it appears here.</p>
      <pre>${`rljob init grpo job.yaml\nrljob ${viewer.mode === "folders" ? "run" : "submit"} job.yaml`}</pre>
    <//>`;
}

/** For a viewer whose rights end at some namespaces. */
function Namespaces({ poll, linked }) {
  const [asked, setAsked] = useState("");
  const readable = poll.data.namespaces;
  const add = (event) => {
    event.preventDefault();
    const name = event.target.elements.namespace.value;
    setAsked(name);
    poll.setNamed([...new Set([...poll.named.filter((each) => readable.includes(each)), name])]);
    event.target.reset();
  };
  const refused = poll.path && [asked, linked].find((name) => name && !readable.includes(name));
  return html`
    <span class="muted">${readable.length > 0 && `in ${readable.join(", ")}`}</span>
    <form class="actions" onSubmit=${add}>
      <input name="namespace" aria-label="Another namespace" placeholder="Another namespace" required
        pattern="[a-z0-9][\\-a-z0-9]{0,62}" title="Lower-case letters, digits and hyphens" />
      <button>Add</button>
    </form>
    ${refused && html`<${Notice}>You may not list the RLJobs in ${refused}.<//>`}`;
}

function Jobs({ jobs, query, viewer }) {
  const [limit, setLimit] = useState(remembered().limit ?? PAGE_SIZE);
  const [chosen, setChosen] = useState(remembered().chosen ?? []);
  useEffect(() => remember({ limit, chosen }), [limit, chosen]);
  const [namespace, phase, search] = ["namespace", "phase", "search"].map((name) => query.get(name) ?? "");
  const namespaces = [...new Set([...jobs.map((job) => job.namespace), namespace].filter(Boolean))].sort();
  const inNamespace = jobs.filter((job) => !namespace || job.namespace === namespace);
  const words = search.toLowerCase().split(" ");
  const found = inNamespace.filter((job) => {
    const cause = job.troubled ? job.message : "";
    const text = [job.name, job.algorithm, job.model, job.sweep, settingsText(job.settings), job.reason, cause].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const shown = found.filter((job) => !phase || job.state === phase).sort(activeThenNewest);
  // The row that Back returns to may have moved down meanwhile.
  const length = Math.max(limit, 1 + shown.findIndex((job) => jobKey(job) === remembered().row));
  const toggle = (key) => setChosen(chosen.includes(key) ? chosen.filter((each) => each !== key) : [...chosen, key]);
  const place = viewer.mode === "folders" ? "folders" : "namespaces";
  return html`
    <${Totals} jobs=${inNamespace} />
    <div class="toolbar">
      <${Search} value=${search} />
      <select aria-label="Namespace" value=${namespace} onChange=${(event) => setQuery("namespace", event.target.value)}>
        <option value="">All ${place}</option>
        ${namespaces.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
      </select>
      <${PhaseFilter} jobs=${found} phase=${phase} />
      ${chosen.length > 0 && html`<a class="button primary end" href=${compareLink(chosen)}>Compare ${chosen.length}</a>`}
    </div>
    ${shown.length === 0 && html`<${Empty} title="No job matches"><p><a href="#/">Clear the filters</a></p><//>`}
    ${shown.length > 0 && html`
      <div class="card scrolls">
        <table class="jobs">
          <thead>
            <tr>
              <th><span class="unseen">Compare</span></th><th>Job</th><th>Phase</th><th>Progress</th>
              <th class="figure">Time left</th><th>Reward</th><th class="figure">Devices</th>
              <th class="figure">Restarts</th><th class="figure">Age</th>
            </tr>
          </thead>
          ${shown.slice(0, length).map((job) => html`<${Row} key=${jobKey(job)} job=${job} chosen=${chosen} toggle=${toggle} />`)}
        </table>
      </div>`}
    ${shown.length > length && html`
      <p class="more">
        <span class="muted">${count(length)} of ${count(shown.length)}</span>
        <button onClick=${() => setLimit(length + 2 * PAGE_SIZE)}>Show more</button>
      </p>`}`;
}

function Totals({ jobs }) {
  const stuck = sum(jobs, (job) => job.troubled && !finished(job));
  const waiting = jobs.filter((job) => job.devices.waitedFor);
  return html`
    <dl class="stats card">
      <${Stat} label="Running" value=${count(sum(jobs, (job) => job.state === "Running"))}>of ${plural(jobs.length, "job")}<//>
      <${Stat} label="Held up" value=${count(stuck)}>and ${count(sum(jobs, (job) => job.phase === "Failed"))} failed<//>
      <${Stat} label="Devices in use" value=${count(sum(jobs, (job) => job.devices.inUse))} />
      <${Stat} label="Devices waited for" value=${count(sum(jobs, (job) => job.devices.waitedFor))}>
        ${waiting.length > 0 && `by ${plural(waiting.length, "job")}`}
      <//>
    </dl>`;
}

function Search({ value }) {
  const field = useRef();
  useEffect(() => {
    const focus = (event) => {
      if (event.key !== "/" || event.target.matches("input:not([type=checkbox]), select")) return;
      event.preventDefault();
      field.current.focus();
    };
    addEventListener("keydown", focus);
    return () => removeEventListener("keydown", focus);
  }, []);
  return html`
    <span class="search">
      <input ref=${field} type="search" aria-label="Search" aria-keyshortcuts="/" placeholder="Name, setting or cause"
        value=${value} onInput=${(event) => setQuery("search", event.target.value)} /><kbd>/</kbd>
    </span>`;
}

function PhaseFilter({ jobs, phase }) {
  const amount = (name) => sum(jobs, (job) => !name || job.state === name);
  return html`
    <div class="segments" role="group" aria-label="Phase">
      ${["", ...STATES].filter((name) => !name || name === phase || amount(name)).map((name) => html`
        <button key=${name} aria-pressed=${name === phase} onClick=${() => setQuery("phase", name)}>
          ${name || "All"} <span class="muted">${count(amount(name))}</span>
        </button>`)}
    </div>`;
}

function Row({ job, chosen, toggle }) {
  const key = jobKey(job);
  const checked = chosen.includes(key);
  const byLoss = job.reward == null && job.loss != null;
  const link = useRef();
  useLayoutEffect(() => {
    const { row, top } = remembered();
    // Not when a filter shows the row anew, while its field has the keyboard.
    if (row !== key || document.activeElement.closest(".toolbar")) return;
    link.current.focus({ preventScroll: true });
    scrollBy(0, link.current.getBoundingClientRect().top - top);
  }, []);
  const leave = () => remember({ row: key, top: link.current.getBoundingClientRect().top });
  return html`
    <tbody onClick=${(event) => event.target.closest("a") && leave()} class=${job.troubled ? "troubled" : ""}>
      <tr>
        <td>
          <input type="checkbox" aria-label="Compare ${job.name}" checked=${checked} onChange=${() => toggle(key)}
            disabled=${!checked && chosen.length >= MAX_COMPARED} />
        </td>
        <th scope="row">
          <a ref=${link} href=${jobLink(job)}>${job.name}</a>
          ${job.sweep && html`
            <p class="settings">
              ${Object.entries(job.settings).map(([name, value]) => html`<code>${name}=${value}</code>`)}
              <a href=${sweepLink(job)} aria-label="Compare the runs of ${job.sweep}">${job.sweep}</a>
            </p>`}
          <small>${[job.namespace, job.algorithm, job.model].filter(Boolean).join(" · ")}</small>
        </th>
        <td><${Badge} state=${job.state} /></td>
        <td><small>${count(job.step)}${job.totalSteps ? ` / ${count(job.totalSteps)}` : ""}</small><${Progress} job=${job} /></td>
        <td class="figure">${duration(job.secondsLeft)}</td>
        <td>
          <span class="trend">
            <span>${number(job.reward ?? job.loss)}</span>
            <${Sparkline} values=${job.sparkline} />
            ${byLoss && html`<small>loss</small>`}
          </span>
        </td>
        <td class="figure">${count(job.devices.total || null)}</td>
        <td class="figure ${job.restarts ? "" : "muted"}">${count(job.restarts)}</td>
        <td class="figure muted" title=${clock(job.created)}><${Age} since=${job.created} /></td>
      </tr>
      ${job.troubled && html`
        <tr>
          <td></td>
          <td colspan="8">
            <p class="cause ${job.phase === "Failed" ? "bad" : "waiting"}"><strong>${job.reason}</strong> <${Message} text=${job.message} /></p>
          </td>
        </tr>`}
    </tbody>`;
}
