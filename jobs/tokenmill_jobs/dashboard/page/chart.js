// One metric, with a line for each run and a band around it.

import { colour, element, hideTooltip, inColourOf, runName, showTooltip } from "./elements.js";
import { short, smoothed, ticks, whole } from "./numbers.js";

const FONT = "11px system-ui, sans-serif";
const FEW_POINTS = 40;
const CLIPPED_SHARE = 0.03;

export class Chart {
  #plot = null;
  #layout = "";
  #area = element("div", { className: "plot" });
  #latest = element("span", { className: "latest" });
  #lines = [];
  #ranges = {};

  // `onZoom` takes the first and last step, or null for all.
  constructor(title, onZoom) {
    this.onZoom = onZoom;
    const widen = () => this.element.classList.toggle("wide");
    const button = element("button", { title: `${title} (click to resize)`, onclick: widen }, title);
    const caption = element("figcaption", {}, button, this.#latest);
    this.element = element("figure", { className: "chart card", ariaLabel: title }, caption, this.#area);
    this.watcher = new ResizeObserver(() => this.#area.clientWidth && this.#plot?.setSize(this.#size()));
    this.watcher.observe(this.#area);
  }

  // Each curve has `run`, `steps` and `values`, and may have `low` and `high`.
  draw(curves, { span, smoothing, log, trim, theme, isScore }) {
    this.#lines = curves.map((curve) => ({
      ...curve,
      low: curve.low ?? curve.values,
      high: curve.high ?? curve.values,
      line: smoothed(curve.values, smoothing),
      isRange: Boolean(curve.low),
    }));
    const lows = this.#lines.flatMap((line) => line.low);
    const isLog = log && lows.some((v) => v > 0) && this.#lines.every((l) => l.values.every((v) => v >= 0));
    const drawable = (values) => (isLog ? values.map((v) => (v > 0 ? v : null)) : values);
    const tables = this.#lines.map((l) => [l.steps, ...[l.high, l.low, l.line].map(drawable)]);
    this.#ranges = { x: span, y: valueRange(tables, span, isLog, trim) };

    const layout = JSON.stringify([curves.map(({ run }) => run.colour), isLog, theme]);
    if (layout === this.#layout) {
      this.#plot.setData(uPlot.join(tables));
    } else {
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#options(isLog, isScore), uPlot.join(tables), this.#area);
      this.#layout = layout;
    }
    const latest = this.#lines.flatMap(({ run, steps, line }) => {
      const at = steps.findLastIndex((step) => step <= span[1]);
      return at < 0 ? [] : [inColourOf(run, element("span", { title: run.name }, short(line[at], 3)))];
    });
    this.#latest.replaceChildren(...latest);
  }

  remove() {
    this.watcher.disconnect();
    this.#plot?.destroy();
    this.element.remove();
  }

  #size() {
    return { width: this.#area.clientWidth, height: this.#area.clientHeight };
  }

  #options(isLog, isScore) {
    const axis = { font: FONT, stroke: colour("--faint"), ticks: { show: false }, gap: 3 };
    const grid = { stroke: colour("--grid"), width: 1 };
    const tint = (run, opacity) => colour(`--run-${run.colour}`, opacity);
    const series = ({ run }, number) => {
      const edge = { stroke: tint(run, isScore ? 0 : 0.26), width: 1, spanGaps: true, points: { show: false } };
      const isSparse = () => this.#lines[number].steps.length <= FEW_POINTS;
      const points = { show: isSparse, size: 4, fill: tint(run) };
      return [edge, { ...edge }, { stroke: tint(run), width: 1.6, spanGaps: true, pxAlign: 0, points }];
    };
    return {
      ...this.#size(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: () => this.#ranges.x },
        y: { distr: isLog ? 3 : 1, range: () => this.#ranges.y },
      },
      axes: [
        {
          ...axis,
          grid,
          size: 22,
          splits: (plot, _, least, most) => ticks(least, most, plot.width / 80).filter(Number.isInteger),
          values: (_, splits) => splits.map((step) => short(step, 10)),
        },
        {
          ...axis,
          grid,
          size: (_, labels) => Math.max(36, 8 + 6.5 * Math.max(...(labels ?? []).map((l) => l.length))),
          splits: (plot, _, least, most) => ticks(least, most, plot.height / 36, isLog),
          filter: (_, splits) => splits,
          values: (_, splits) => splits.map((value) => short(value, 7)),
        },
      ],
      series: [{}, ...this.#lines.flatMap(series)],
      bands: this.#lines.map(({ run }, n) => ({ series: [3 * n + 1, 3 * n + 2], fill: tint(run, isScore ? 0.08 : 0.14) })),
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 4 },
        sync: { key: "steps", filters: { pub: (event) => event === "mousemove" || event === "mouseleave" } },
        bind: { dblclick: () => () => this.onZoom(null) },
      },
      hooks: {
        setSelect: [(plot) => this.#zoomToSelection(plot)],
        ready: [
          (plot) => {
            plot.over.onmousemove = (event) => this.#describe(plot, event, isScore);
            plot.over.onmouseleave = hideTooltip;
          },
        ],
      },
    };
  }

  #zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (!width) return;
    plot.setSelect({ width: 0, height: 0 }, false);
    this.onZoom([Math.max(Math.floor(plot.posToVal(left, "x")), 0), Math.ceil(plot.posToVal(left + width, "x"))]);
  }

  #describe(plot, event, isScore) {
    const step = plot.posToVal(event.clientX - plot.over.getBoundingClientRect().left, "x");
    const rows = this.#lines.map(({ run, steps, values, low, high, line, isRange }) => {
      const at = steps.reduce((best, s, n) => (Math.abs(s - step) < Math.abs(steps[best] - step) ? n : best), 0);
      const notes = [
        line !== values && `smoothed ${short(line[at])}`,
        isRange && `${short(low[at])} to ${short(high[at])}`,
        `${isRange && !isScore ? "around " : ""}step ${whole(steps[at])}`,
      ];
      return [runName(run), short(values[at]), ...notes.map((note) => element("small", {}, note))];
    });
    showTooltip(event.clientX, event.clientY, rows);
  }
}

// What is in view, with a margin. Clipping goes by the lines, less their highest and lowest points.
function valueRange(tables, [first, last], isLog, trim) {
  const ends = (inView) =>
    tables.flatMap(([steps, high, low, line]) => {
      const kept = (values) => values.filter((value, n) => value != null && inView(steps[n]));
      const sorted = Float64Array.from(trim ? kept(line) : [...kept(high), ...kept(low), ...kept(line)]).sort();
      const clipped = trim ? Math.floor(sorted.length * CLIPPED_SHARE) : 0;
      return sorted.length ? [sorted[clipped], sorted.at(-1 - clipped)] : [];
    });
  const inside = ends((step) => step >= first && step <= last);
  const all = (new Set(inside).size > 1 ? inside : ends(() => true)).map((v) => (isLog ? Math.log(v) : v));
  const [least, most] = [Math.min(...all), Math.max(...all)];
  const isFlat = most - least <= Math.abs(most) * 1e-6;
  const margin = isFlat ? (isLog ? 0.1 : Math.abs(most) * 0.1 || 1) : (most - least) * 0.06;
  return [least - margin, most + margin].map((end) => (isLog ? Math.exp(end) : end));
}
