// A prompt with its completions side by side, from the best rewarded to the worst.
import { createContext, html, useContext } from "../vendor/htm-preact.js";
import { jobLink } from "../api.js";
import { count, number, plural } from "../format.js";

export const MAX_SHOWN = 256;
const MAX_MARKS = 200; // in one text
const ENDINGS = { maxTurns: "out of turns", broken: "broken" };
const Sought = createContext("");

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? ""));

const byReward = (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0;

/** A group's lines follow each other, and may be only some of it. Its `size` is null where nothing tells it. */
function groupsOf(lines, usualSize) {
  const groups = [];
  for (const line of lines) {
    const key = JSON.stringify([line.step, line.source, line.row, line.epoch, line.prompt]);
    const open = groups.at(-1);
    if (open?.key === key && open.lines.length !== open.size) open.lines.push(line);
    else groups.push({ key, size: line.group_size ?? usualSize, lines: [line] });
  }
  // The log is cut off only at its end.
  return groups.map(({ size, lines }, index) => ({ size: size ?? (index < groups.length - 1 ? lines.length : null), lines: lines.sort(byReward) }));
}

/** `across` says that they are of several steps, and `followed` that they are of one prompt. */
export function Groups({ job, lines, groupSize, sought = "", across, followed }) {
  const rewards = lines.map((line) => line.reward).filter(Number.isFinite);
  const scale = [Math.min(0, ...rewards), Math.max(0, ...rewards)];
  return html`
    <${Sought.Provider} value=${sought}>
      ${groupsOf(lines.slice(0, MAX_SHOWN), groupSize).map((group) => html`<${Group} ...${{ ...group, job, scale, across, followed }} />`)}
    <//>`;
}

/** The text, with what was searched for marked. Its pieces stay text. */
function Marked({ value }) {
  const [text, sought] = [asText(value), useContext(Sought)];
  if (!sought) return text;
  const parts = text.split(new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  const marked = parts.slice(0, 2 * MAX_MARKS).map((part, index) => (index % 2 ? html`<mark>${part}</mark>` : part));
  return [...marked, parts.slice(2 * MAX_MARKS).join("")];
}

function Text({ value }) {
  if (!Array.isArray(value)) return html`<pre>${asText(value) ? html`<${Marked} value=${value} />` : html`<span class="muted">(empty)</span>`}</pre>`;
  return value.map((turn) => html`<small>${asText(turn?.role)}</small><pre><${Marked} value=${turn?.content ?? turn} /></pre>`);
}

/** An agent's episode. The model's own turns, which are what is trained, have a bar. */
function Conversation({ line }) {
  const turns = line.messages.map((turn, index) => html`
    ${turn?.sequence !== line.messages[index - 1]?.sequence && html`<p class="muted">Sequence ${(turn?.sequence ?? 0) + 1}</p>`}
    <div class=${turn?.trained && !line.problem ? "turn trained" : "turn"}>
      <small>${[turn?.role, turn?.name, turn?.trained && !line.problem && "trained"].filter(Boolean).map(asText).join(" · ")}</small>
      ${turn?.reasoning_content && html`<pre class="muted"><${Marked} value=${turn.reasoning_content} /></pre>`}
      ${turn?.content && html`<pre><${Marked} value=${turn.content} /></pre>`}
      ${[turn?.tool_calls ?? []].flat().map((call) => html`<pre>→ <${Marked} value=${call?.function?.name} /> <${Marked} value=${call?.function?.arguments} /></pre>`)}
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

function Group({ job, lines, size, scale: [low, high], across, followed }) {
  const { step, prompt, source, row } = lines[0];
  const rendered = lines.find((line) => line.rendered_prompt != null)?.rendered_prompt;
  const rewards = lines.map((line) => line.reward).filter(Number.isFinite);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const whole = lines.length === size;
  const part = size ? `${count(lines.length)} of ${plural(size, "completion")}` : `${plural(lines.length, "completion")}, perhaps not all`;
  return html`
    <section class="card group">
      <div class="prompt">
        <header><h3>${across ? html`<a href=${jobLink(job, "samples", { step })}>Step ${count(step)}</a>` : "Prompt"}</h3><small>${row != null && `${source} · row ${row}`}</small></header>
        <${Images} lines=${lines} />
        <div class="text" tabindex="0"><${Text} value=${prompt} /></div>
        ${rendered != null && html`
          <details><summary>As the model saw it</summary><pre class="text" tabindex="0">${asText(rendered)}</pre></details>`}
        ${!followed && Number.isInteger(row) && html`<a class="follow" href=${jobLink(job, "samples", { source, row })}>Follow this prompt</a>`}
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
                ${line.advantage != null && html`<span class="muted advantage">advantage ${line.advantage > 0 ? "+" : ""}${number(line.advantage)}</span>`}
                ${line.advantage === null && html`<span class="muted advantage">not trained on</span>`}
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
