// A job's charts, and where the time of a step goes.
import { html, useMemo } from "../vendor/htm-preact.js";
import { COLOURS, Chart, ViewControls, useView } from "../chart.js";
import { count, percent, plural, seconds } from "../format.js";
import { Empty } from "../parts.js";
import { lineOf, rateOf } from "../readings.js";
import { setQuery } from "../router.js";

const MAX_FOUND = 12;

function standardCharts(curves) {
  const line = (name, label) => lineOf(curves, name, label);
  const matching = (pattern) =>
    Object.keys(curves.series).filter((name) => pattern.test(name)).map((name) => line(name, name.replace(/^\w+\//, "")));
  const parts = matching(/^reward\/[^/]+$/);
  const scores = matching(/^eval\/(reward|accuracy|pass@\d+)$/);
  const stale = curves.series.staleness?.mean.some(Boolean);
  return [
    ["Reward", [line("reward", "total"), ...(parts.length > 1 ? parts : [])]],
    ["KL to the teacher", [line("teacher_kl", "training"), exact(line("eval/teacher_kl", "evaluation"))]],
    ["Reward by source", matching(/^source\/[^/]+\/reward$/).map((each) => ({ ...each, label: each.label.split("/")[0] }))],
    ["Loss", [line("loss", "training"), exact(line("eval/loss", "evaluation"))]],
    ["Evaluation", scores.map(exact)],
    ["Accuracy", [line("accuracy")]],
    ["KL divergence", [line("kl")]],
    ["Completion length", [line("completion_length")]],
    ["In an episode", ["turns", "calls", "errors"].map((name) => line(`agent/${name}`, name))],
    ["Tokens per second", [rateOf(curves, "tokens", "trained"), rateOf(curves, "completion_tokens", "generated")]],
    ["Gradient norm", [line("grad_norm")]],
    ["Staleness", stale ? [line("staleness", "oldest"), line("staleness_mean", "mean")] : []],
    ["Learning rate", [exact(line("learning_rate"))]],
  ];
}

// Not noisy, so smoothing would only make it lag.
const exact = (line) => line && { ...line, exact: true };

function foundCharts(curves, search) {
  const names = Object.keys(curves.series).filter((name) => name.toLowerCase().includes(search.toLowerCase()));
  return names.sort().slice(0, MAX_FOUND).map((name) => [name, [lineOf(curves, name)]]);
}

export function Curves({ job, query }) {
  const view = useView(query);
  const search = query.get("metric") ?? "";
  const { curves } = job.history ?? {};
  const marks = [...(job.history?.marks ?? []), ...job.edits.map((edit) => ({ ...edit, kind: "edit" }))];
  const charts = useMemo(
    () => (!curves ? [] : search ? foundCharts(curves, search) : standardCharts(curves))
      .map(([title, lines]) => [title, lines.filter((line) => line?.steps.length).slice(0, COLOURS)])
      .filter(([, lines]) => lines.length),
    [curves, search],
  );
  if (!curves) return html`<${Empty} title="The curves could not be read"><p>${job.historyRefusal}</p><//>`;
  if (!curves.steps.length) {
    const over = job.phase === "Failed" || job.phase === "Succeeded";
    const early = over ? "The job ended before it finished a step." : "They appear when the first step has finished.";
    const why = job.step ? "None of its steps has been copied here. They are in metrics.jsonl, in its output folder." : early;
    return html`<${Empty} title=${over ? "No curves" : "No curves yet"}><p>${why}</p><//>`;
  }
  const last = Math.max(curves.steps.at(-1), ...marks.map((mark) => mark.step), 1);
  const has = (kind) => marks.some((mark) => mark.kind === kind);
  return html`
    <div class="toolbar">
      <input type="search" list="metrics" aria-label="Find a metric" value=${search}
        placeholder="Find among ${Object.keys(curves.series).length} metrics" onInput=${(event) => setQuery("metric", event.target.value)} />
      <datalist id="metrics">${Object.keys(curves.series).sort().map((name) => html`<option value=${name} />`)}</datalist>
      <${ViewControls} view=${view} />
      <ul class="legend end">
        ${curves.steps.at(-1) < job.step && html`<li>Up to step ${count(curves.steps.at(-1))}</li>`}
        ${curves.width > 1 && html`<li>A point is the mean of ${count(curves.width)} steps</li>`}
        ${has("checkpoint") && html`<li><i class="checkpoint" />checkpoint</li>`}
        ${has("restart") && html`<li><i class="restart" />restart</li>`}
        ${has("edit") && html`<li><i class="edit" />settings changed</li>`}
      </ul>
    </div>
    ${charts.length === 0 && html`
      <${Empty} title="No metric matches">${curves.hasMore && html`<p>The job logs more than are kept here. See its metrics.jsonl.</p>`}<//>`}
    ${job.edits.length > 0 && html`
      <ul class="legend" aria-label="Changed settings">
        ${job.edits.map(({ step, text }) => html`<li><i class="edit" /><span><b>From step ${count(step)}</b> ${text}</span></li>`)}
      </ul>`}
    <div class="charts">
      ${charts.map(([title, lines], index) => html`
        <${Chart} key=${title} title=${title} lines=${lines} view=${view} marks=${marks} span=${[0, last]}
          kind=${index === 0 ? "leading" : ""} />
        ${index === 0 && !search && job.stepTime && html`<${StepTime} key="time" time=${job.stepTime} />`}`)}
    </div>`;
}

function StepTime({ time }) {
  const total = time.parts.reduce((sum, part) => sum + part.seconds, 0);
  return html`
    <section class="card step-time" aria-label="Where a step's time goes">
      <header>
        <h3>Where a step's time goes</h3>
        <span class="reading" title="The mean of the last steps"><b>${seconds(time.seconds)}</b> <small>mean of ${plural(time.steps, "step")}</small></span>
      </header>
      <div class="shares" aria-hidden="true">
        ${time.parts.map((part, index) => html`<i class="line-${index}" style=${{ flexGrow: (100 * part.seconds) / total }} />`)}
      </div>
      <ul>
        ${time.parts.map((part, index) => html`
          <li>
            <i class="line-${index}" /><span>${part.label}</span>
            <span class="muted figure">${seconds(part.seconds)}</span><b class="figure">${percent(part.seconds / time.seconds)}</b>
          </li>`)}
      </ul>
      ${total > 1.01 * time.seconds && html`<small>Each part is its slowest rank's, so they add up to more than the step.</small>`}
      ${time.advice && html`<p>${time.advice}</p>`}
    </section>`;
}
