// One job: how it is doing, what can be done to it, and a tab for each way to look at it.
import { html, useEffect } from "../vendor/htm-preact.js";
import { jobLink, jobPath, usePoll } from "../api.js";
import { count, duration, number, percent } from "../format.js";
import { Age, Badge, Empty, Loaded, Message, Notice, Progress, REPLACED, Stat } from "../parts.js";
import { failingRewards } from "../readings.js";
import { setQuery, useTitle } from "../router.js";
import { Actions } from "./actions.js";
import { Allocation } from "./allocation.js";
import { Curves } from "./curves.js";
import { Events, Logs, Manifest } from "./records.js";
import { Samples } from "./samples.js";

const TABS = { curves: Curves, samples: Samples, allocation: Allocation, events: Events, logs: Logs, manifest: Manifest };

export function JobPage({ id, tab: named, query }) {
  useTitle(id.name);
  const poll = usePoll(jobPath(id));
  const tab = Object.hasOwn(TABS, named) ? named : "curves";
  const run = query.get("run");
  useEffect(() => {
    if (!run && poll.data) setQuery("run", poll.data.run);
  }, [run, poll.data?.run]);
  const replaced = (job) => html`
    <${Empty} title="Another run has this name"><p>${REPLACED} <a href=${jobLink(job)}>Open that one</a></p><//>`;
  const show = (job) => html`
    <div class="heading">
      <div class="title">
        <h1>${job.name}</h1>
        <${Badge} state=${job.state} />
        ${!job.troubled && job.state !== "Running" && html`<small><${Message} text=${job.message} /></small>`}
        <p class="muted">
          <a href="#/?${new URLSearchParams({ namespace: job.namespace })}">${job.namespace}</a>
          ${[job.algorithm, job.model].filter(Boolean).map((text) => ` · ${text}`)} · created <${Age} since=${job.created} /> ago
        </p>
      </div>
      <${Actions} job=${job} reload=${poll.reload} />
    </div>
    <div class="notices"><${Notices} job=${job} /></div>
    <${Figures} job=${job} />
    <nav class="tabs" aria-label="Views of the job">
      ${Object.keys(TABS).map((name) => html`
        <a href=${jobLink(job, name)} aria-current=${name === tab ? "page" : undefined}>${name[0].toUpperCase() + name.slice(1)}</a>`)}
    </nav>
    <${TABS[tab]} job=${job} query=${query} />`;
  return html`<${Loaded} poll=${poll}>${(job) => (run && run !== job.run ? replaced(job) : show(job))}<//>`;
}

function Notices({ job }) {
  const log = (query) => html`<a href=${jobLink(job, "logs", query)}>See the log</a>`;
  const failing = ({ name, evaluation, share, step }) => html`
    <${Notice} kind=${share === 1 ? "bad" : "waiting"} title="Reward errors">
      <code>${name}</code> failed for ${percent(share)} of the samples of ${evaluation ? "the evaluation at " : ""}step ${count(step)}. ${log()}
    <//>`;
  return html`
    ${job.troubled && html`
      <${Notice} kind=${job.state === "Failed" ? "bad" : "waiting"} title=${job.reason}>
        <${Message} text=${job.message} /> ${job.blamedWorker && log({ worker: job.blamedWorker })}
      <//>`}
    ${failingRewards(job.history?.curves).map(failing)}
    ${(job.status.warnings ?? []).map((text) => html`<${Notice} kind="waiting" title="Warning"><${Message} text=${text} /><//>`)}`;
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
