// One job: how it is doing, what can be done to it, and a tab for each way to look at it.
import { html, useState } from "../vendor/htm-preact.js";
import { jobPath, request, usePoll } from "../api.js";
import { compareLink, jobKey } from "../compare.js";
import { age, count, duration, number } from "../format.js";
import { Badge, Loaded, Message, Notice, Progress, Stat } from "../parts.js";
import { useTitle } from "../router.js";
import { Allocation } from "./allocation.js";
import { Curves } from "./curves.js";
import { Events, Logs, Manifest } from "./records.js";
import { Samples } from "./samples.js";

const TABS = { curves: Curves, samples: Samples, allocation: Allocation, events: Events, logs: Logs, manifest: Manifest };

export function JobPage({ id, tab: named, query }) {
  useTitle(id.name);
  const poll = usePoll(jobPath(id));
  const tab = Object.hasOwn(TABS, named) ? named : "curves";
  return html`
    <${Loaded} poll=${poll}>
      ${(job) => html`
        <div class="heading">
          <div class="title">
            <h1>${job.name}</h1>
            <${Badge} state=${job.phase} />
            <p class="muted">
              <a href="#/?${new URLSearchParams({ namespace: job.namespace })}">${job.namespace}</a>
              ${[job.algorithm, job.model, `created ${age(job.created)} ago`].filter(Boolean).map((text) => ` · ${text}`)}
            </p>
          </div>
          <${Actions} job=${job} reload=${poll.reload} />
        </div>
        <div class="notices"><${Notices} job=${job} /></div>
        <${Figures} job=${job} />
        <nav class="tabs" aria-label="Views of the job">
          ${Object.keys(TABS).map((name) => html`
            <a href="#/${jobPath(job)}/${name}" aria-current=${name === tab ? "page" : undefined}>
              ${name[0].toUpperCase() + name.slice(1)}
            </a>`)}
        </nav>
        <${TABS[tab]} job=${job} query=${query} />`}
    <//>`;
}

function Notices({ job }) {
  const { lastFailure, warnings } = job.status;
  const failed = job.phase === "Failed";
  return html`
    ${job.troubled && html`
      <${Notice} kind=${failed ? "bad" : "waiting"} title=${job.reason}>
        <${Message} text=${job.message} /> ${failed && lastFailure && html`<a href="#/${jobPath(job)}/logs">See the log</a>`}
      <//>`}
    ${(warnings ?? []).map((text) => html`<${Notice} kind="quiet" title="Warning"><${Message} text=${text} /><//>`)}`;
}

function Figures({ job }) {
  const { lastFailure } = job.status;
  const { total, inUse } = job.devices;
  const byLoss = job.reward == null && job.loss != null;
  return html`
    <dl class="stats card">
      <${Stat} label="Step" value=${count(job.step)}>
        ${job.totalSteps ? `of ${count(job.totalSteps)}` : ""}<${Progress} job=${job} />
      <//>
      <${Stat} label="Time left" value=${duration(job.secondsLeft)}>${job.activity}<//>
      <${Stat} label=${byLoss ? "Loss" : "Reward"} value=${number(job.reward ?? job.loss)} />
      <${Stat} label="Devices in use" value=${count(inUse)}>${total > 0 && `of ${count(total)}`}<//>
      <${Stat} label="Restarts" value=${count(job.restarts)}>${job.restarts > 0 && lastFailure && `last failure: ${lastFailure.reason}`}<//>
      <${Stat} label="Checkpoint" value=${job.checkpointStep ? `step ${count(job.checkpointStep)}` : count(null)} />
    </dl>`;
}

function Actions({ job, reload }) {
  const rights = usePoll(`${jobPath(job)}/rights`, 60000).data ?? {};
  const [error, setError] = useState();
  const [typed, setTyped] = useState(null);
  const act = async (action, body) => {
    setError(await request(`${jobPath(job)}/${action}`, { body }).then(() => null, (refusal) => refusal));
    reload();
  };
  const scale = (event) => {
    event.preventDefault();
    act("scale", { replicas: Number(typed) });
  };
  const live = job.phase !== "Succeeded" && job.phase !== "Failed";
  const servers = job.allocation?.servers;
  return html`
    <div class="actions">
      ${live && rights.scale && job.allocation?.generation?.decoupled && html`
        <form class="inline" onSubmit=${scale}>
          <label class="inline">
            Servers
            <input type="number" min="0" max="4096" required value=${typed ?? servers}
              onInput=${(event) => setTyped(event.target.value)} />
          </label>
          <button disabled=${typed == null || Number(typed) === servers}>Scale</button>
        </form>`}
      <a class="button" href=${compareLink([jobKey(job)])}>Compare</a>
      ${live && rights.suspend && html`
        <button class=${job.suspend ? "primary" : ""} onClick=${() => act("suspend", { suspend: !job.suspend })}>
          ${job.suspend ? "Resume" : "Suspend"}
        </button>`}
    </div>
    ${error && html`<${Notice} title="That was refused">${error.message}<//>`}`;
}
