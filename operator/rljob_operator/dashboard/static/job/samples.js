// A step's samples, or those of all steps that hold some text or answer one prompt.
import { html, useEffect, useMemo, useState } from "../vendor/htm-preact.js";
import { jobLink, jobPath, request, usePoll } from "../api.js";
import { Chart } from "../chart.js";
import { count, plural } from "../format.js";
import { Empty, Loaded } from "../parts.js";
import { setQuery } from "../router.js";
import { Groups, MAX_SHOWN } from "./groups.js";

const ENOUGH_FOUND = 64;

export function Samples({ job, query }) {
  const asked = Object.fromEntries(["text", "source", "row"].filter((name) => query.get(name)).map((name) => [name, query.get(name)]));
  const from = query.get("from") ?? "0";
  const search = (event) => {
    event.preventDefault();
    const { text: _, ...prompt } = asked;
    const text = event.target.elements.text.value;
    location.hash = jobLink(job, "samples", text ? { ...prompt, text } : prompt);
  };
  return html`
    <form class="toolbar" role="search" onSubmit=${search}>
      <input key=${asked.text} name="text" type="search" maxlength="500" aria-label="Text to find" placeholder="Text in any step's samples"
        defaultValue=${asked.text ?? ""} />
      <button>Search</button>
      ${(asked.text || asked.row) && html`<a href=${jobLink(job, "samples")}>Back to the steps</a>`}
    </form>
    ${asked.text || asked.row
      ? html`<${Found} key=${JSON.stringify([asked, from])} job=${job} asked=${asked} from=${from} />`
      : html`<${OneStep} job=${job} wanted=${query.get("step")} />`}`;
}

function OneStep({ job, wanted }) {
  const poll = usePoll(`${jobPath(job)}/samples?${new URLSearchParams(wanted ? { step: wanted } : {})}`);
  const show = (data) => {
    if (data.step == null) {
      const samples = !job.allocation || job.allocation.generation;
      const why = samples ? "They appear when a step has finished." : `${job.algorithm} samples no completions.`;
      return html`<${Empty} title="No samples"><p>${samples && job.phase === "Failed" ? "The job logged none." : why}</p><//>`;
    }
    return html`<${Steps} data=${data} wanted=${wanted} /><${Groups} job=${job} lines=${data.lines} groupSize=${data.groupSize} />`;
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

/** The server looks through a long run piece by piece. This asks on until there is a page of samples, and does not poll. */
function useSearch(job, asked, from) {
  const [state, setState] = useState({});
  useEffect(() => {
    const stop = new AbortController();
    (async () => {
      for (let data = { lines: [], next: from }, busy = true; busy && !stop.signal.aborted; ) {
        const path = `${jobPath(job)}/samples/search?${new URLSearchParams({ ...asked, from: data.next })}`;
        const page = (await request(path, { signal: stop.signal })).data;
        data = { ...page, lines: [...data.lines, ...page.lines] };
        busy = data.next != null && data.lines.length < ENOUGH_FOUND;
        setState({ data: { ...data, busy } });
      }
    })().catch((error) => setState({ error }));
    return () => stop.abort();
  }, []);
  return state;
}

function Found({ job, asked, from }) {
  const show = ({ lines, next, busy, groupSize, keptSteps }) => {
    const range = `from step ${count(Math.max(Number(from), 1))} to ${next == null ? "the last" : count(next - 1)}`;
    const shown = lines.length > MAX_SHOWN ? `the first ${MAX_SHOWN} of ` : "";
    return html`
      <div class="toolbar">
        <h2>${asked.row ? `Row ${asked.row} of ${asked.source}` : "Search"}</h2>
        <span class="muted" role="status">${shown}${plural(lines.length, "sample")} ${range}${busy ? ", searching on…" : ""}</span>
        ${from !== "0" && html`<a href=${jobLink(job, "samples", asked)}>From the start</a>`}
        ${keptSteps != null && html`
          <small class="end">The cluster keeps the samples of ${plural(keptSteps, "step")}. All are in samples.jsonl, in the job's output folder.</small>`}
      </div>
      ${!busy && lines.length === 0 && html`<${Empty} title="No sample matches"><p>Only the samples that logging.samplesPerStep logs are searched.</p><//>`}
      ${asked.row && !asked.text && html`<${RewardOfPrompt} lines=${lines} />`}
      <${Groups} job=${job} lines=${lines} groupSize=${groupSize} sought=${asked.text} across followed=${asked.row} />
      ${!busy && next != null && html`
        <p class="more"><a class="button" href=${jobLink(job, "samples", { ...asked, from: next })} onClick=${() => scrollTo(0, 0)}>Later steps</a></p>`}`;
  };
  return html`<${Loaded} poll=${useSearch(job, asked, from)}>${show}<//>`;
}

function RewardOfPrompt({ lines }) {
  const [zoom, setZoom] = useState(null);
  const drawn = useMemo(() => {
    const byStep = new Map();
    for (const { step, reward } of lines) if (Number.isFinite(reward)) byStep.set(step, [...(byStep.get(step) ?? []), reward]);
    const [steps, rewards] = [[...byStep.keys()], [...byStep.values()]];
    const values = rewards.map((each) => each.reduce((sum, reward) => sum + reward) / each.length);
    const [low, high] = [Math.min, Math.max].map((pick) => rewards.map((each) => pick(...each)));
    return [{ label: "reward", steps, points: steps, width: 1, values, low, high, exact: true }];
  }, [lines]);
  return drawn[0].steps.length > 1 && html`<${Chart} title="This prompt's mean reward" lines=${drawn} view=${{ smoothing: 0, zoom, setZoom }} />`;
}
