// The tabs that show a job's records as they are: events, logs and the manifest.
import { html, useLayoutEffect, useRef } from "../vendor/htm-preact.js";
import { jobPath, usePoll } from "../api.js";
import { clock } from "../format.js";
import { Badge, Empty, Loaded, Message } from "../parts.js";
import { setQuery } from "../router.js";

const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function Events({ job }) {
  const table = (events) => html`
    <div class="card scrolls">
      <table class="events">
        <thead><tr><th>Time</th><th>Reason</th><th>Message</th></tr></thead>
        <tbody>
          ${events.map((event) => html`
            <tr>
              <td class="muted">${clock(event.time)}</td>
              <td><span class="badge ${event.type === "Warning" ? "waiting" : "quiet"}">${event.reason}</span></td>
              <td>
                <${Message} text=${event.message} />
                ${event.about && event.about !== job.name && html`<small>${event.about}</small>`}
              </td>
            </tr>`)}
        </tbody>
      </table>
    </div>`;
  const none = html`<${Empty} title="No events"><p>Kubernetes keeps them for about an hour.</p><//>`;
  return html`<${Loaded} poll=${usePoll(`${jobPath(job)}/events`)}>${(events) => (events.length ? table(events) : none)}<//>`;
}

export function Logs({ job, query }) {
  const show = (workers) => {
    if (!workers.length) {
      return html`<${Empty} title="No logs"><p>The job has no pods. Those that fail or finish it are kept for their logs.</p><//>`;
    }
    const chosen = query.get("worker") ?? (workers.find((each) => each.name === job.blamedWorker) ?? workers[0]).name;
    const worker = workers.find((each) => each.name === chosen);
    const names = [...workers.map(({ name }) => name), ...(worker ? [] : [chosen])];
    return html`
      <div class="toolbar">
        <select aria-label="Pod" value=${chosen} onChange=${(event) => setQuery("worker", event.target.value)}>
          ${names.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
        </select>
        ${worker && html`<${Badge} state=${worker.state} />`}
        <span class="muted end">The last 1,000 lines</span>
      </div>
      <${Log} key=${chosen} path="${jobPath(job)}/logs/${encodeURIComponent(chosen)}" />`;
  };
  return html`<${Loaded} poll=${usePoll(`${jobPath(job)}/workers`)}>${show}<//>`;
}

/** It follows the end until the reader scrolls up. */
function Log({ path }) {
  const poll = usePoll(path);
  const [box, following] = [useRef(), useRef(true)];
  useLayoutEffect(() => {
    if (box.current && following.current) box.current.scrollTop = box.current.scrollHeight;
  }, [poll.data]);
  const onScroll = ({ target }) => (following.current = target.scrollHeight - target.scrollTop - target.clientHeight < 24);
  const show = ({ text }) => html`
    <pre class="card log" ref=${box} onScroll=${onScroll} tabindex="0" role="region" aria-label="Log">
      ${text.replace(TERMINAL_CODES, "") || "Nothing has been logged yet."}
    </pre>`;
  return html`<${Loaded} poll=${poll}>${show}<//>`;
}

export function Manifest({ job }) {
  const line = (text) => {
    const [, indent, key, rest] = text.match(/^([ -]*)([\w./-]+:(?= |$))?(.*)$/s);
    return [indent, key && html`<span class="key">${key}</span>`, `${rest}\n`];
  };
  const show = ({ text }) => html`
    ${job.status.outputUri && html`<div class="toolbar"><span class="muted">Output</span><code>${job.status.outputUri}</code></div>`}
    <pre class="card manifest" tabindex="0" role="region" aria-label="Manifest">${text.trimEnd().split("\n").map(line)}</pre>`;
  return html`<${Loaded} poll=${usePoll(`${jobPath(job)}/manifest`)}>${show}<//>`;
}
