// One step's prompts, each with its completions side by side from the best rewarded to the worst.
import { html } from "../vendor/htm-preact.js";
import { jobPath, usePoll } from "../api.js";
import { count, number, plural } from "../format.js";
import { Empty, Loaded } from "../parts.js";
import { setQuery } from "../router.js";

const MAX_SHOWN = 256;
const ENDINGS = { maxTurns: "out of turns", broken: "broken" };

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? ""));

const byReward = (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0;

/** A group's lines follow each other, and may be only its first. Its `size` is null where nothing tells it. */
function groupsOf(lines, usualSize) {
  const groups = [];
  for (const line of lines) {
    const key = JSON.stringify([line.source, line.row, line.epoch, line.prompt]);
    const open = groups.at(-1);
    if (open?.key === key && open.lines.length !== open.size) open.lines.push(line);
    else groups.push({ key, size: line.group_size ?? usualSize, lines: [line] });
  }
  // The log is cut off only at its end.
  return groups.map(({ size, lines }, index) => ({ size: size ?? (index < groups.length - 1 ? lines.length : null), lines: lines.sort(byReward) }));
}

export function Samples({ job, query }) {
  const wanted = query.get("step");
  const poll = usePoll(`${jobPath(job)}/samples?${new URLSearchParams(wanted ? { step: wanted } : {})}`);
  const show = (data) => {
    if (data.step == null) {
      const samples = !job.allocation || job.allocation.generation;
      const why = samples ? "They appear when a step has finished." : `${job.algorithm} samples no completions.`;
      return html`<${Empty} title="No samples"><p>${samples && job.phase === "Failed" ? "The job logged none." : why}</p><//>`;
    }
    const rewards = data.lines.map((line) => line.reward).filter(Number.isFinite);
    const scale = [Math.min(0, ...rewards), Math.max(0, ...rewards)];
    return html`
      <${Steps} data=${data} wanted=${wanted} />
      ${groupsOf(data.lines.slice(0, MAX_SHOWN), data.groupSize).map((group) => html`<${Group} ...${group} scale=${scale} />`)}`;
  };
  return html`<${Loaded} poll=${{ ...poll, data: poll.data ?? poll.previous }}>${show}<//>`;
}

/** A folder has every step's samples, in `range`. A cluster keeps those of some `steps`. */
function Steps({ data, wanted }) {
  const { steps, range, lines } = data;
  const step = Number(wanted ?? data.step);
  const [min, max] = range ?? [0, steps.length - 1];
  const position = range ? step : steps.indexOf(steps.includes(step) ? step : data.step);
  const go = (to) => setQuery("step", range ? to : steps[to]);
  const shown = lines.length > MAX_SHOWN ? `the first ${MAX_SHOWN} of ` : "";
  return html`
    <div class="toolbar">
      <button aria-label="Earlier step" disabled=${position <= min} onClick=${() => go(position - 1)}>‹</button>
      <input type="range" class="steps" aria-label="Step" aria-valuetext=${data.step} min=${min} max=${max} value=${position}
        onInput=${(event) => go(event.target.valueAsNumber)} />
      <button aria-label="Later step" disabled=${position >= max} onClick=${() => go(position + 1)}>›</button>
      <h2>Step ${count(data.step)}</h2>
      <span class="muted">${shown}${plural(lines.length, "sample")} shown · green is above its prompt's mean</span>
      <label class="inline end">
        <input type="checkbox" checked=${!wanted} onChange=${() => setQuery("step", wanted ? null : data.step)} />
        Follow the newest step
      </label>
    </div>`;
}

function Text({ value }) {
  if (!Array.isArray(value)) return html`<pre>${asText(value) || html`<span class="muted">(empty)</span>`}</pre>`;
  return value.map((turn) => html`<small>${asText(turn?.role)}</small><pre>${asText(turn?.content ?? turn)}</pre>`);
}

/** An agent's episode. The model's own turns, which are what is trained, have a bar. */
function Conversation({ line }) {
  const turns = line.messages.map((turn, index) => html`
    ${turn?.sequence !== line.messages[index - 1]?.sequence && html`<p class="muted">Sequence ${(turn?.sequence ?? 0) + 1}</p>`}
    <div class=${turn?.trained && !line.problem ? "turn trained" : "turn"}>
      <small>${[turn?.role, turn?.name, turn?.trained && !line.problem && "trained"].filter(Boolean).map(asText).join(" · ")}</small>
      ${turn?.reasoning_content && html`<pre class="muted">${asText(turn.reasoning_content)}</pre>`}
      ${turn?.content && html`<pre>${asText(turn.content)}</pre>`}
      ${[turn?.tool_calls ?? []].flat().map((call) => html`<pre>→ ${asText(call?.function?.name)} ${asText(call?.function?.arguments)}</pre>`)}
    </div>`);
  return html`${turns}${line.problem && html`<p class="muted">Left out of training: ${asText(line.problem)}</p>`}`;
}

/** One of a group's lines has them. */
function Images({ lines }) {
  const line = lines.find((each) => Array.isArray(each.thumbnails)) ?? lines[0];
  const shown = [line.thumbnails].flat().filter((url) => typeof url === "string" && url.startsWith("data:image/jpeg;base64,"));
  const others = Number.isInteger(line.images) ? line.images - shown.length : 0;
  if (!shown.length && others < 1) return null;
  return html`
    <div class="images">
      ${shown.map((url, index) => html`<img src=${url} alt=${`Image ${index + 1} of the prompt`} />`)}
      ${others > 0 && html`<small>${plural(others, "image")} not shown</small>`}
    </div>`;
}

function Group({ lines, size, scale: [low, high] }) {
  const { prompt, source, row } = lines[0];
  const rewards = lines.map((line) => line.reward).filter(Number.isFinite);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const whole = lines.length === size;
  const part = size ? `${count(lines.length)} of ${plural(size, "completion")}` : `${plural(lines.length, "completion")}, perhaps not all`;
  return html`
    <section class="card group">
      <div class="prompt">
        <header><h3>Prompt</h3><small>${row != null && `${source} · row ${row}`}</small></header>
        <${Images} lines=${lines} />
        <div class="text" tabindex="0"><${Text} value=${prompt} /></div>
        <footer>${whole ? "" : html`<strong>${part}</strong> · their `}mean reward ${number(mean)}</footer>
      </div>
      <ol>
        ${lines.map((line) => {
          const parts = Object.entries(line.rewards ?? {}).filter(([name]) => !name.endsWith("/error"));
          const failed = (name) => line.rewards[`${name}/error`];
          return html`
            <li class="completion">
              <header>
                <b>${number(line.reward)}</b>
                <progress class=${whole && line.reward != null && line.reward > mean ? "good" : "quiet"} aria-hidden="true"
                  value=${high > low && line.reward != null ? (line.reward - low) / (high - low) : 0} max="1" />
                ${line.truncated && html`<small>cut off</small>`}
                ${ENDINGS[line.ending] && html`<small>${ENDINGS[line.ending]}</small>`}
              </header>
              <div class="text" tabindex="0">
                ${Array.isArray(line.messages) ? html`<${Conversation} line=${line} />` : html`<${Text} value=${line.completion} />`}
              </div>
              ${(parts.length > 1 || parts.some(([name]) => failed(name))) && html`
                <footer>${parts.map(([name, value]) => `${name} ${failed(name) ? "failed" : number(value)}`).join(" · ")}</footer>`}
            </li>`;
        })}
      </ol>
    </section>`;
}
