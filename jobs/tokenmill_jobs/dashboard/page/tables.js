// The runs side by side: their configs, and their latest scores.

import { $, element, inColourOf, runName } from "./elements.js";
import { short, whole } from "./numbers.js";

let drawn = "";

export function drawTables(runs, allKeys) {
  // Only on a change, or text could not be selected while a run trains.
  const state = JSON.stringify([allKeys, runs.map((run) => [run.name, run.colour, run.versions.details])]);
  if (state === drawn) return;
  drawn = state;
  drawConfigs(runs, allKeys);
  drawScores(runs.filter((run) => run.scores.size));
}

function fill(table, runs, rows) {
  const names = runs.map((run) => element("th", { scope: "col" }, runName(run)));
  const body = rows.map(([title, cells]) => element("tr", {}, element("th", { scope: "row" }, title), ...cells));
  table.replaceChildren(element("tr", {}, element("th", { scope: "col" }), ...names), ...body);
  table.hidden = rows.length === 0;
}

function drawConfigs(shown, allKeys) {
  const runs = shown.filter((run) => run.details.config);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.details.config)))];
  const text = (value) => (value === undefined ? "–" : typeof value === "string" ? value : JSON.stringify(value));
  const rows = keys.flatMap((key) => {
    const texts = runs.map((run) => text(run.details.config[key]));
    if (new Set(texts).size === 1 && runs.length > 1 && !allKeys) return [];
    const cells = runs.map((run, n) => {
      const isUsual = 2 * texts.filter((other) => other === texts[n]).length > runs.length;
      return inColourOf(run, element("td", { className: isUsual ? "" : "unusual" }, texts[n]));
    });
    return [[key, cells]];
  });
  fill($("#configs table"), runs, rows);
  const waiting = shown.filter((run) => !run.details.config).map((run) => run.name);
  const notes = [
    runs.length > 1 && !rows.length && "The configs are the same.",
    waiting.length && `No checkpoint yet, and so no config: ${waiting.join(", ")}.`,
  ];
  $("#configs p").textContent = notes.filter(Boolean).join(" ");
  $("#configs label").hidden = runs.length < 2;
  $("#configs").hidden = shown.length === 0;
}

function drawScores(runs) {
  const titles = [...new Set(runs.flatMap((run) => [...run.scores.keys()]))];
  const cell = (score) => {
    if (!score) return element("td", {}, "–");
    const interval = score.interval?.map((end) => short(end, 3)).join("–");
    const notes = element("small", {}, interval ?? "");
    return element("td", { title: `step ${whole(score.step)}` }, short(score.value), " ", notes);
  };
  fill($("#scores table"), runs, titles.map((title) => [title, runs.map((run) => cell(run.scores.get(title)?.at(-1)))]));
  $("#scores").hidden = runs.length === 0;
}
