// Which charts there are, and where each goes. Any key that is not named here is a training metric.

import { Chart } from "./chart.js";
import { $ } from "./elements.js";

const SECTIONS = {
  routing: ["max_expert_load", "balance_loss", "router_z_loss"],
  system: ["tokens_per_s", "mfu", "step_s", "data_wait_s", "peak_memory_bytes", "workers", "epoch", "epochs"],
};
const LEADING = ["reward", "validation_reward", "loss", "validation_loss"];
const TRAILING = ["grad_norm", "learning_rate", "skipped_steps"];
const NOISELESS = ["learning_rate", "epoch", "epochs", "workers", "peak_memory_bytes", "skipped_steps"];

const charts = new Map();

export function drawCharts(runs, settings, zoom, onZoom) {
  const wanted = new Map();
  const add = (section, title, curve) => {
    const id = `${section} ${title}`;
    if (!title.toLowerCase().includes(settings.filter.toLowerCase())) return;
    if (!wanted.has(id)) wanted.set(id, { id, section, title, curves: [] });
    wanted.get(id).curves.push(curve);
  };
  for (const run of runs) {
    for (const [key, curve] of Object.entries(run.curves)) add(sectionOf(key), key, { run, ...curve });
    for (const [title, scores] of run.scores) add("evaluations", title, { run, ...scoreCurve(scores) });
  }
  for (const [id, chart] of charts) {
    if (wanted.has(id)) continue;
    chart.remove();
    charts.delete(id);
  }

  const ordered = [...wanted.values()].sort((a, b) => rank(a) - rank(b));
  for (const section of ["training", "evaluations", ...Object.keys(SECTIONS)]) {
    const grid = $(`#${section} .charts`);
    const members = ordered.filter((entry) => entry.section === section);
    $(`#${section}`).hidden = members.length === 0;
    members.forEach(({ id, title }, place) => {
      if (!charts.has(id)) charts.set(id, new Chart(title, onZoom));
      const { element } = charts.get(id);
      if (grid.children[place] !== element) grid.insertBefore(element, grid.children[place] ?? null);
    });
  }
  for (const { id, section, title, curves } of ordered) {
    const span = zoom ?? [0, Math.max(1, ...curves.map(({ run, steps }) => Math.max(run.lastStep, steps.at(-1))))];
    const isScore = section === "evaluations";
    const smoothing = isScore || NOISELESS.includes(stem(title)) ? 0 : settings.smoothing;
    charts.get(id).draw(curves, { ...settings, span, smoothing, isScore });
  }
}

const stem = (key) => key.split(".")[0];

const sectionOf = (key) => Object.keys(SECTIONS).find((name) => SECTIONS[name].includes(stem(key))) ?? "training";

function rank({ section, title }) {
  const order = SECTIONS[section] ?? [...LEADING, null, ...TRAILING];
  return order.indexOf(order.includes(stem(title)) ? stem(title) : null);
}

function scoreCurve(scores) {
  return {
    steps: scores.map((score) => score.step),
    values: scores.map((score) => score.value),
    low: scores.map((score) => score.interval?.[0] ?? score.value),
    high: scores.map((score) => score.interval?.[1] ?? score.value),
  };
}
