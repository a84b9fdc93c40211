// A line chart over steps, drawn by uPlot. Its lines come from readings.js.
import { createContext, html, useContext, useEffect, useLayoutEffect, useMemo, useRef, useState } from "./vendor/htm-preact.js";
import { useStored } from "./api.js";
import { count, number, plural, tick } from "./format.js";
import { readingOf } from "./readings.js";
import { setQuery } from "./router.js";

export const Theme = createContext("light");
export const COLOURS = 8;

// With no more points than this, each gets a dot and the line is not smoothed.
const FEW_POINTS = 12;
const MAX_SMOOTHING = 0.99;
const COLUMNS_PER_LINE = 4;
const STEP_INCREMENTS = Array.from({ length: 30 }, (_, n) => [1, 2, 5][n % 3] * 10 ** Math.floor(n / 3));

/** What the charts of a page share. The address holds it; without one, the smoothing is the last that was chosen. */
export function useView(query) {
  const [usual, setUsual] = useStored("smoothing", 0.6);
  const [dragged, drag] = useState(null); // browsers limit how often the address may change
  const given = Number(query.get("smoothing") || NaN);
  const valid = given >= 0 && given <= MAX_SMOOTHING;
  useEffect(() => {
    if (!valid) setQuery("smoothing", usual);
  }, [valid]);
  const setSmoothing = (value) => {
    setUsual(value);
    setQuery("smoothing", value);
    drag(null);
  };
  const zoom = useMemo(() => {
    const range = (query.get("zoom") ?? "").split("_").map(parseFloat);
    return range.length === 2 && range.every(Number.isFinite) && range[0] < range[1] ? range : null;
  }, [query.get("zoom")]);
  const setZoom = (range) => setQuery("zoom", range?.map((step) => Number(step.toFixed(2))).join("_"));
  return { smoothing: dragged ?? (valid ? given : usual), drag, setSmoothing, zoom, setZoom };
}

export const ViewControls = ({ view }) => html`
  <label class="inline">
    Smoothing
    <input type="range" min="0" max=${MAX_SMOOTHING} step="0.01" value=${view.smoothing}
      onInput=${(event) => view.drag(event.target.valueAsNumber)} onChange=${(event) => view.setSmoothing(event.target.valueAsNumber)} />
    <span class="figure">${view.smoothing.toFixed(2)}</span>
  </label>
  ${view.zoom && html`<button onClick=${() => view.setZoom(null)}>Reset zoom</button>`}`;

function smoothed(values, weight) {
  let [total, share] = [0, 0];
  return values.map((value) => (total = weight * total + value) / (share = weight * share + 1));
}

/** For each line its smoothed values, its own, and its extremes. Lines need not have the same steps. */
function columnsOf(lines, smoothing) {
  return uPlot.join(lines.map(({ steps, values, low, high, exact }) => {
    const shown = exact || steps.length <= FEW_POINTS ? values : smoothed(values, smoothing);
    return [steps, shown, values, high ?? values, low ?? values];
  }));
}

function drawMarks(plot, marks, colour) {
  const { ctx, bbox } = plot;
  const pixel = uPlot.pxRatio;
  ctx.save();
  ctx.lineWidth = pixel;
  for (const { kind, step } of marks) {
    if (step < plot.scales.x.min || step > plot.scales.x.max) continue;
    const [x, bottom] = [Math.round(plot.valToPos(step, "x", true)) + 0.5, bbox.top + bbox.height];
    ctx.beginPath();
    if (kind !== "checkpoint") {
      ctx.strokeStyle = colour(kind === "edit" ? "--good" : "--waiting");
      ctx.setLineDash(kind === "edit" ? [] : [4 * pixel, 3 * pixel]);
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bottom);
      ctx.stroke();
    } else {
      ctx.fillStyle = colour("--muted");
      ctx.moveTo(x, bottom - 5 * pixel);
      ctx.lineTo(x - 3 * pixel, bottom);
      ctx.lineTo(x + 3 * pixel, bottom);
      ctx.fill();
    }
  }
  ctx.restore();
}

/** `now` holds the chart's latest properties, so that new data needs no new plot. */
function optionsOf(holder, now, setCursor) {
  const style = getComputedStyle(holder);
  const colour = (name) => style.getPropertyValue(name);
  const stroke = (line, index) => colour(`--line-${(line.colour ?? index) % COLOURS}`);
  const { lines } = now.current;
  const axis = { stroke: colour("--muted"), font: `11px ${style.fontFamily}`, ticks: { show: false } };
  const values = (_, ticks) => ticks.map(tick);
  const hidden = { width: 0, points: { show: false }, spanGaps: true };
  const range = (_, first, last) => now.current.view.zoom ?? now.current.span ?? (first < last ? [first, last] : [first - 1, last + 1]);
  return {
    width: holder.clientWidth,
    height: holder.clientHeight,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    scales: {
      x: { time: false, range },
      y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.08, true) : [0, 1]) },
    },
    axes: [
      { ...axis, values, size: 24, space: 64, incrs: STEP_INCREMENTS, grid: { show: false } },
      { ...axis, values, size: 52, space: 32, grid: { stroke: colour("--grid"), width: 1 } },
    ],
    series: [{}, ...lines.flatMap((line, index) => {
      const show = () => now.current.lines[index].steps.length <= FEW_POINTS;
      const points = { show, size: 5, fill: stroke(line, index) };
      const own = { ...hidden, stroke: `${stroke(line, index)}44`, width: 1 };
      return [{ stroke: stroke(line, index), width: 1.75, spanGaps: true, points }, own, { ...hidden }, { ...hidden }];
    })],
    bands: lines.map((line, index) => ({
      series: [3, 4].map((column) => column + COLUMNS_PER_LINE * index),
      fill: `${stroke(line, index)}1c`,
    })),
    cursor: {
      y: false,
      sync: { key: "steps", filters: { pub: (kind) => kind === "mousemove" || kind === "mouseleave" } },
      drag: { setScale: false, dist: 6 },
      move: (plot, left, top) => [left < 0 ? left : plot.valToPos(plot.data[0][plot.posToIdx(left)], "x"), top],
      // The dot is on the step's own value, which is the one that is written out.
      points: {
        size: (_, series) => (series % COLUMNS_PER_LINE === 2 ? 7 : 0),
        fill: (plot, series) => plot.series[series - 1].stroke?.(),
        width: 0,
      },
      bind: { dblclick: () => () => now.current.view.setZoom(null) },
    },
    hooks: {
      draw: [(plot) => drawMarks(plot, now.current.marks, colour)],
      setCursor: [(plot) => setCursor(plot.cursor.idx == null ? null : plot.data[0][plot.cursor.idx])],
      setSelect: [(plot) => {
        const { left, width } = plot.select;
        if (width) now.current.view.setZoom([left, left + width].map((x) => plot.posToVal(x, "x")));
        plot.setSelect({ width: 0, height: 0 }, false);
      }],
    },
  };
}

const Reading = ({ value, when }) => html`<b>${number(value)}</b>${when && html` <small>${when}</small>`}`;

function onKey(event, plot, cursor, view) {
  const { min, max } = plot.scales.x;
  const steps = plot.data[0].filter((step) => step >= min && step <= max);
  const at = steps.includes(cursor) ? steps.indexOf(cursor) : steps.length - 1;
  const stride = event.shiftKey ? Math.ceil(steps.length / 20) : 1;
  const moves = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: steps.length };
  if (event.key in moves) {
    const step = steps[Math.min(Math.max(moves[event.key], 0), steps.length - 1)];
    plot.setCursor({ left: plot.valToPos(step, "x"), top: 1 });
  } else if (event.key === "+" && steps.length > 4) view.setZoom([(min + steps[at]) / 2, (max + steps[at]) / 2]);
  else if (event.key === "-" || event.key === "Escape") view.setZoom(null);
  else return;
  event.preventDefault();
}

export function Chart({ title, lines, view, marks = [], span, kind = "" }) {
  const [holder, plot, now] = [useRef(), useRef(), useRef()];
  const [cursor, setCursor] = useState(null);
  const theme = useContext(Theme);
  const columns = useMemo(() => columnsOf(lines, view.smoothing), [lines, view.smoothing]);
  now.current = { lines, view, marks, span };
  useLayoutEffect(() => {
    const element = holder.current;
    const created = (plot.current = new uPlot(optionsOf(element, now, setCursor), columns, element));
    const sizes = new ResizeObserver(() => created.setSize({ width: element.clientWidth, height: element.clientHeight }));
    sizes.observe(element);
    return () => {
      sizes.disconnect();
      created.destroy();
    };
  }, [theme, JSON.stringify(lines.map((line) => [line.label, line.colour]))]);
  useLayoutEffect(() => plot.current.setData(columns), [columns, view.zoom, JSON.stringify(marks)]);

  const before = columns[0][columns[0].indexOf(cursor) - 1] ?? -1;
  const passed = cursor == null ? [] : marks.filter((mark) => mark.step > before && mark.step <= cursor);
  const where = cursor == null ? "" : [`step ${count(cursor)}`, ...new Set(passed.map((mark) => mark.text))].join(" · ");
  return html`
    <figure class="card chart ${kind}" aria-label=${title}>
      <figcaption>
        <h3>${title}</h3>
        <span class="muted where" title=${where}>${where}</span>
        ${lines.length === 1 && !kind.includes("named") && html`<span class="reading"><${Reading} ...${readingOf(lines[0], cursor)} /></span>`}
      </figcaption>
      <div class="plot" ref=${holder} tabindex="0" role="img"
        aria-label="${title}, ${plural(columns[0].length, "point")}. Arrow keys move along it, plus zooms in."
        onKeyDown=${(event) => onKey(event, plot.current, cursor, view)}
        onBlur=${() => plot.current.setCursor({ left: -10, top: -10 })} />
      ${(lines.length > 1 || kind.includes("named")) && html`
        <ul class="legend">
          ${lines.map((line, index) => html`
            <li><i class="line-${(line.colour ?? index) % COLOURS}" />${line.label} <${Reading} ...${readingOf(line, cursor)} /></li>`)}
        </ul>`}
    </figure>`;
}
