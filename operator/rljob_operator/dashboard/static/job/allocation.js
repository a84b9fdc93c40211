// The allocation drawn as pods, each with its ranks.
import { html, useState } from "../vendor/htm-preact.js";
import { jobLink, jobPath, usePoll } from "../api.js";
import { count, plural } from "../format.js";
import { Badge, Empty } from "../parts.js";

const MAX_DRAWN = 256;

const upTo = (length) => Array.from({ length: Math.min(length, MAX_DRAWN) }, (_, index) => index);
const aboveOne = (letter, size, value = size) => (size > 1 ? [`${letter}${value}`] : []);
const layoutText = ({ data, tensor, pipeline, context, expert }) =>
  [`d${data}m${tensor}p${pipeline}`, ...aboveOne("c", context), ...aboveOne("e", expert)].join("");

/** Neighbouring ranks form a tensor group, then come context, data and pipeline. Experts go round data and context. */
function placeOf(rank, { data, tensor, context = 1, expert = 1 }) {
  const shard = Math.floor(rank / tensor) % (data * context);
  return {
    tensor: rank % tensor,
    context: shard % context,
    data: Math.floor(shard / context),
    expert: shard % expert,
    pipeline: Math.floor(rank / (tensor * context * data)),
  };
}

export function Allocation({ job }) {
  const { data: workers = [], error } = usePoll(`${jobPath(job)}/workers`);
  const [chosen, choose] = useState(0);
  if (!job.allocation) return html`<${Empty} title="No allocation"><p>The job has no manifest that can be planned.</p><//>`;
  const { text, trainerPods, devicesPerPod, servers, generation } = job.allocation;
  const shared = generation && !generation.decoupled ? [{ ...generation, name: "generator", calls: ["actor_gen"] }] : [];
  const models = [...job.allocation.models, ...shared];
  const { layout } = models[chosen];
  const pod = (role, number, devices) => {
    const worker = workers.find((each) => each.role === role && each.number === number);
    const logs = worker && jobLink(job, "logs", { worker: worker.name });
    return html`
      <li class="card pod">
        <header>
          <h3>${worker ? html`<a href=${logs} title="The log of ${worker.name}">${role} ${number}</a>` : `${role} ${number}`}</h3>
          <small>${worker?.node}</small>
          ${worker ? html`<${Badge} state=${worker.state} />` : !error && html`<small>no pod</small>`}
        </header>
        <ul class="ranks">${devices}</ul>
      </li>`;
  };
  const rank = (number) => {
    const { data, tensor, pipeline, context, expert } = placeOf(number, layout);
    const title = [
      `Data-parallel replica ${data}, tensor shard ${tensor}, pipeline stage ${pipeline}`,
      ...aboveOne("context slice ", layout.context, context),
      ...aboveOne("share of experts ", layout.expert, expert),
    ].join(", ");
    const place = [`d${data} m${tensor} p${pipeline}`, ...aboveOne("c", layout.context, context), ...aboveOne("e", layout.expert, expert)];
    return html`<li class="line-${data % 8}" title=${title}><b>rank ${number}</b><small>${place.join(" ")}</small></li>`;
  };
  const device = (number) => html`<li class="serving"><b>device ${number}</b><small>${generation.backend}</small></li>`;
  const more = (total) => total > MAX_DRAWN && html`<li class="muted">and ${count(total - MAX_DRAWN)} more</li>`;
  return html`
    <div class="toolbar">
      <h2>Trainer</h2>
      <span class="muted">${plural(trainerPods, "pod")} of ${plural(devicesPerPod, "device")}, coloured by data-parallel replica of</span>
      <select aria-label="Model" value=${chosen} onChange=${(event) => choose(Number(event.target.value))}>
        ${models.map((model, index) => html`<option value=${index}>${model.name}</option>`)}
      </select>
      <code class="end">${text}</code>
    </div>
    <ul class="pods">
      ${upTo(trainerPods).map((number) => pod("trainer", number, upTo(devicesPerPod).map((each) => rank(number * devicesPerPod + each))))}
      ${more(trainerPods)}
    </ul>
    ${generation?.decoupled && html`
      <div class="toolbar">
        <h2>Generation</h2><span class="muted">${count(job.status.readyReplicas ?? 0)} of ${plural(servers, "server")} ready</span>
      </div>
      <ul class="pods">
        ${upTo(servers).map((number) => pod("generation", number, upTo(generation.devicesEach).map(device)))}${more(servers)}
      </ul>`}
    <div class="card scrolls">
      <table>
        <thead><tr><th>Model</th><th>Layout</th><th>Backend</th><th>Calls</th></tr></thead>
        <tbody>
          ${models.map((model) => html`
            <tr>
              <th scope="row">${model.name}</th><td><code>${layoutText(model.layout)}</code></td>
              <td>${model.backend}</td><td>${model.calls.join(", ")}</td>
            </tr>`)}
        </tbody>
      </table>
    </div>`;
}
