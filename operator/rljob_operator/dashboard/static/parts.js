// Small pieces that the pages share. Preact sets whatever they are given as text, never as markup.
import { html, useEffect, useState } from "./vendor/htm-preact.js";
import { age, count } from "./format.js";

const TONES = {
  Running: "active",
  Starting: "waiting",
  Pending: "waiting",
  Restarting: "waiting",
  ContainerCreating: "waiting",
  Succeeded: "good",
  Completed: "good",
  Suspending: "waiting",
  Suspended: "quiet",
  Deleting: "quiet",
  Terminating: "quiet",
  Ended: "quiet",
  Unknown: "quiet",
};

export const tone = (state) => TONES[state] ?? "bad";
export const Badge = ({ state }) => html`<span class="badge ${tone(state)}">${state}</span>`;

/** A job's message, with what it puts in backticks set as code. */
export const Message = ({ text }) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

/** It keeps time itself, since a page is not drawn again while its data stays the same. */
export function Age({ since }) {
  const [text, setText] = useState(() => age(since));
  useEffect(() => {
    const update = () => setText(age(since));
    const timer = setInterval(update, 1000);
    update();
    return () => clearInterval(timer);
  }, [since]);
  return text;
}

/** In place of a job that has taken the name of the one that an address was made for. */
export const REPLACED = "The run that this address was made for is gone, and another has its name.";

/** The settings in which a run differs from those beside it. */
export const settingsText = (settings) => Object.entries(settings ?? {}).map(([name, value]) => `${name}=${value}`).join(" ");

export const Empty = ({ title, children }) => html`<div class="empty"><h2>${title}</h2>${children}</div>`;

export const Notice = ({ kind = "bad", title, children }) => html`
  <div class="notice ${kind}" role=${kind === "bad" ? "alert" : "status"}>
    ${title && html`<strong>${title}</strong>`}<span>${children}</span>
  </div>`;

export const Stat = ({ label, value, children }) => html`
  <div class="stat"><dt>${label}</dt><dd><b>${value}</b>${children && html`<span>${children}</span>`}</dd></div>`;

export const Progress = ({ job }) => html`
  <progress class=${tone(job.state)} value=${job.totalSteps ? job.step : 0} max=${job.totalSteps || 1}
    aria-label="Step ${count(job.step)} of ${count(job.totalSteps)}" />`;

/** Calls its child with the data once there is some, and shows an error in its place or above it. */
export function Loaded({ poll, children }) {
  const { data, error } = poll;
  if (data === undefined && !error) return html`<p class="loading" role="status">Loading…</p>`;
  if (data === undefined) {
    const title = { 403: "You may not see this", 404: "Not found" }[error.status] ?? "This could not be loaded";
    return html`<${Empty} title=${title}><p>${error.message}</p><//>`;
  }
  return html`
    ${error ? html`<${Notice} kind="waiting" title="Not up to date">${error.message} Trying again.<//>` : null}
    ${children(data)}`;
}

export function Sparkline({ values }) {
  const [width, height] = [88, 24];
  const points = Array.isArray(values) ? values.filter(Number.isFinite) : [];
  const low = Math.min(...points);
  const span = Math.max(...points) - low;
  const x = (index) => 1 + (index * (width - 2)) / (points.length - 1);
  const y = (value) => 2 + (height - 4) * (span ? 1 - (value - low) / span : 0.5);
  const line = points.map((value, index) => `${x(index).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
  return html`
    <svg class="sparkline" width=${width} height=${height} aria-hidden="true">
      ${points.length > 1 && html`<polyline points=${line} />`}
    </svg>`;
}
