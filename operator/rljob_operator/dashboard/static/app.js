// The frame around every page: who is looking, the theme, and which page the address names.
import { html, render, useEffect, useLayoutEffect, useRef, useState } from "./vendor/htm-preact.js";
import { token, usePoll, useStored } from "./api.js";
import { Theme } from "./chart.js";
import { ComparePage } from "./compare.js";
import { JobPage } from "./job/page.js";
import { JobsPage } from "./jobs.js";
import { Loaded, Notice } from "./parts.js";
import { remembered, useRoute, useTitle } from "./router.js";

const systemDark = matchMedia("(prefers-color-scheme: dark)");

function useTheme() {
  const [chosen, choose] = useStored("theme", "");
  const [dark, setDark] = useState(systemDark.matches);
  useEffect(() => systemDark.addEventListener("change", (event) => setDark(event.matches)), []);
  const system = dark ? "dark" : "light";
  const theme = chosen || system;
  // Not in an effect: the charts read the new colours while they are drawn.
  document.documentElement.dataset.theme = theme;
  const other = theme === "dark" ? "light" : "dark";
  return [theme, other, () => choose(other === system ? "" : other)];
}

function SignIn({ error, done }) {
  useTitle("Sign in");
  const field = useRef();
  useLayoutEffect(() => field.current.focus(), []);
  const submit = (event) => {
    event.preventDefault();
    token.set(field.current.value.trim());
    done();
  };
  return html`
    <form class="card sign-in" onSubmit=${submit}>
      <h1>Sign in</h1>
      <p>The dashboard has no rights of its own. It shows and does what your Kubernetes token allows.</p>
      ${token.get() && html`<${Notice}>${error.message}<//>`}
      <label for="token">Token</label>
      <input id="token" ref=${field} type="password" required pattern="\\s*[!-~]+\\s*" autocomplete="off" />
      <button class="primary">Sign in</button>
      <p class="hint">
        For a service account: <code>kubectl create token NAME</code>. Or run <code>rljob dashboard</code>, which uses
        your kubeconfig.
      </p>
    </form>`;
}

function Page({ route, viewer }) {
  const [page, namespace, name, tab] = route.parts;
  if (page === "compare") return html`<${ComparePage} query=${route.query} />`;
  if (page !== "jobs" || !name) return html`<${JobsPage} query=${route.query} viewer=${viewer} />`;
  return html`<${JobPage} key="${namespace}/${name}" id=${{ namespace, name }} tab=${tab} query=${route.query} />`;
}

function App() {
  const route = useRoute();
  const [theme, otherTheme, switchTheme] = useTheme();
  const viewer = usePoll("viewer", 30000);
  const main = useRef();
  useEffect(() => addEventListener("unauthorized", viewer.reload), []);
  // As after loading a page, the keyboard goes on from the top of the new content.
  const place = route.parts.slice(0, 3).join("/");
  const firstPlace = useRef(place);
  useEffect(() => {
    if (place === firstPlace.current) return;
    firstPlace.current = null;
    if (remembered().row) return; // the list goes back to that row
    main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [place]);
  const signOut = () => {
    token.set(null);
    location.reload();
  };
  const comparing = route.parts[0] === "compare";
  const who = viewer.data && [viewer.data.place, viewer.data.name.replace("system:serviceaccount:", "")];
  return html`
    <button class="skip" onClick=${() => main.current.focus()}>Skip to content</button>
    <header class="top">
      <a class="brand" href="#/"><img src="static/icon.svg" alt="" width="22" height="22" />RLJob</a>
      ${viewer.data && html`
        <nav aria-label="Pages">
          <a href="#/" aria-current=${comparing ? undefined : "page"}>Jobs</a>
          <a href="#/compare" aria-current=${comparing ? "page" : undefined}>Compare</a>
        </nav>`}
      <span class="who">${who?.filter(Boolean).join(" · ")}</span>
      ${viewer.data && token.get() && html`<button class="quiet" onClick=${signOut}>Sign out</button>`}
      <button class="quiet icon" onClick=${switchTheme} aria-label="Use the ${otherTheme} theme" title="Use the ${otherTheme} theme">
        <svg width="16" height="16" viewBox="0 0 16 16" aria-hidden="true">
          <circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" />
          <path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" />
        </svg>
      </button>
    </header>
    <main ref=${main} tabindex="-1">
      <${Theme.Provider} value=${theme}>
        ${viewer.error?.status === 401 && html`<${SignIn} error=${viewer.error} done=${viewer.reload} />`}
        ${viewer.error?.status !== 401 && html`
          <${Loaded} poll=${viewer.data ? { data: viewer.data } : viewer}>
            ${(data) => html`<${Page} route=${route} viewer=${data} />`}
          <//>`}
      <//>
    </main>`;
}

render(html`<${App} />`, document.getElementById("app"));
