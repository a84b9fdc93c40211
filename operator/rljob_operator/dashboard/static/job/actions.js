// What can be done to a job.
import { html, useState } from "../vendor/htm-preact.js";
import { jobPath, request, usePoll } from "../api.js";
import { compareLink, jobKey } from "../compare.js";
import { Notice } from "../parts.js";

// Suspend and Resume share a button. It rests this long, so that a second click or key press does not undo the first.
const REST_MS = 1000;

export function Actions({ job, reload }) {
  const rights = usePoll(`${jobPath(job)}/rights`, 60000).data ?? {};
  const [error, setError] = useState();
  const act = async (action, body) => {
    const refusal = await request(`${jobPath(job)}/${action}`, { body }).then(() => null, (reason) => reason);
    setError(refusal);
    reload();
    return !refusal;
  };
  const live = !["Succeeded", "Failed", "Deleting"].includes(job.state);
  return html`
    <div class="actions">
      ${live && rights.scale && job.allocation?.generation?.decoupled && html`<${Servers} servers=${job.allocation.servers} act=${act} />`}
      <a class="button" href=${compareLink([jobKey(job)])}>Compare</a>
      ${live && rights.suspend && html`<${Suspend} suspended=${job.suspend} act=${act} />`}
    </div>
    ${error && html`<${Notice} title="That was refused">${error.message}<//>`}`;
}

/** The field follows the job, except while it holds a number that has not been sent. */
function Servers({ servers, act }) {
  const [typed, setTyped] = useState(null);
  const scale = async (event) => {
    event.preventDefault();
    if (typed != null && (await act("scale", { replicas: Number(typed) }))) setTyped((now) => (now === typed ? null : now));
  };
  return html`
    <form class="inline" onSubmit=${scale}>
      <label class="inline">
        Servers
        <input type="number" min="0" max="4096" required value=${typed ?? servers}
          onInput=${({ target }) => setTyped(target.value === String(servers) ? null : target.value)} />
      </label>
      <button disabled=${typed == null}>Scale</button>
    </form>`;
}

function Suspend({ suspended, act }) {
  const [resting, setResting] = useState(false);
  const toggle = async (event) => {
    if (resting || event.detail > 1) return;
    setResting(true);
    await act("suspend", { suspend: !suspended });
    setTimeout(() => setResting(false), REST_MS);
  };
  // Not `disabled`, which would take the keyboard's focus away.
  return html`<button class=${suspended ? "primary" : ""} aria-disabled=${resting} onClick=${toggle}>${suspended ? "Resume" : "Suspend"}</button>`;
}
