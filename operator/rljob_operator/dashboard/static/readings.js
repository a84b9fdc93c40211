// A metric as a line, and what may be said of it at a step. Points are means; numbers come from the steps themselves.
import { count } from "./format.js";

const FAILURE_SHARE = /^(eval\/)?reward\/([^/]+)\/error$/;

/** One metric of a history as a line, or null. `figures` is missing from a long run that release 0.1.0 recorded. */
export function lineOf(curves, name, label = name) {
  const series = curves.series[name];
  if (!series) return null;
  const kept = (column) => column?.filter((_, index) => series.mean[index] != null);
  const merged = curves.width > 1 ? { low: kept(series.low), high: kept(series.high) } : {};
  const [figures, failures] = [curves.figures[name], curves.figures[`${name}/error`]];
  const failing = failures?.last === 1 && !(figures?.step >= failures.step);
  const extremes = figures ?? (merged.low && { low: Math.min(...merged.low), high: Math.max(...merged.high) });
  const run = { points: curves.steps, width: curves.width };
  return { label, steps: kept(curves.steps), values: kept(series.mean), figures, extremes, failing, ...run, ...merged };
}

/** An amount for each second of a step. */
export function rateOf(curves, name, label) {
  const [amounts, times] = [curves.series[name], curves.series.step_seconds];
  if (!amounts || !times) return null;
  const total = (series, index) => series.mean[index] * series.count[index];
  const mean = amounts.mean.map((amount, index) => (amount != null && times.mean[index] ? total(amounts, index) / total(times, index) : null));
  const [amount, time] = [curves.figures[name], curves.figures.step_seconds];
  const figures = amount && amount.step === time?.step ? { step: amount.step, last: amount.last / time.last } : undefined;
  return { ...lineOf({ ...curves, series: { [name]: { mean } } }, name, label), figures };
}

/** A line's `value` at a step, or with no step its last. Where that is another step's value, or a mean, `when` says so. */
export function readingOf(line, step) {
  const { steps, values, points, figures } = line;
  if (step == null && line.failing) return { when: "every call fails" };
  if (step == null && figures) return { value: figures.last, when: figures.step < points.at(-1) ? `at step ${count(figures.step)}` : "" };
  const point = step == null ? points.at(-1) : points.find((each) => each >= step);
  const index = steps.findLastIndex((each) => each <= point);
  if (index < 0) return {};
  const [value, last] = [values[index], steps[index]];
  const first = last && last - ((last - 1) % line.width);
  if (first < last) return { value, when: `mean of steps ${count(first)}–${count(last)}` };
  return { value, when: last === (step ?? point) ? "" : `at step ${count(last)}` };
}

/** The rewards of which some calls failed when they were last called, each with the `share` and the `step`. */
export function failingRewards(curves) {
  return Object.entries(curves?.figures ?? {}).flatMap(([metric, { last, step }]) => {
    const [, evaluation, name] = metric.match(FAILURE_SHARE) ?? [];
    return name && last > 0 ? [{ name, evaluation: Boolean(evaluation), share: last, step }] : [];
  });
}
