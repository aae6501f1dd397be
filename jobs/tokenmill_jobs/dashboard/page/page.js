// Asks the server what has changed, fetches that, and draws.

import { get } from "./api.js";
import { drawCharts } from "./charts.js";
import { $ } from "./elements.js";
import { whole } from "./numbers.js";
import { drawSidebar } from "./sidebar.js";
import { drawTables } from "./tables.js";
import { drawViewers } from "./viewers.js";

const POLL_MS = 2000;
const SHOWN_AT_FIRST = 8;
const COLOURS = 10;
const REMEMBERED = ["smoothing", "log", "trim", "theme"];

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let runs = new Map();
let zoom = null;
let wake = () => {};
let isStale = false; // the user has asked for something since the last refresh began

const shown = () => [...runs.values()].filter((run) => run.isShown);

function refreshNow() {
  isStale = true;
  wake();
}

function show(run) {
  const uses = Array.from({ length: COLOURS }, (_, n) => shown().filter((other) => other.colour === n).length);
  const fewest = Math.min(...uses);
  if (uses[run.colour] !== fewest) run.colour = uses.indexOf(fewest);
  run.isShown = true;
}

function toggle(run) {
  if (run.isShown) run.isShown = false;
  else show(run);
  draw();
  refreshNow();
}

function zoomTo(steps) {
  zoom = steps;
  $("#hint").hidden = Boolean(zoom);
  $("#unzoom").hidden = !zoom;
  $("#unzoom").textContent = zoom ? `Steps ${whole(zoom[0])} to ${whole(zoom[1])} ×` : "";
  refreshNow();
}

// Returns whether anything that is drawn has changed.
async function refresh() {
  const statuses = await get("runs", shown().map((run) => ["shown", run.name]));
  const before = runs;
  const blank = (name) => ({ name, isShown: false, versions: {} });
  runs = new Map(statuses.map((s) => [s.name, Object.assign(before.get(s.name) ?? blank(s.name), { status: s })]));

  const found = [...runs.values()].filter((run) => !before.has(run.name));
  const byAge = found.toSorted((a, b) => (a.status.idle_s ?? 0) - (b.status.idle_s ?? 0));
  const newest = byAge.slice(0, Math.max(SHOWN_AT_FIRST - shown().length, 0));
  found.filter((run) => newest.includes(run)).forEach(show);
  isStale ||= newest.length > 0 || shown().some((run) => run.status.share_read < 1 && !run.status.problem);

  const changes = await Promise.all(shown().filter((run) => run.status.curves_version).map(fetchChanges));
  return changes.some(Boolean) || found.length > 0 || runs.size !== before.size || runs.size === 0;
}

async function fetchChanges(run) {
  const versions = { curves: `${run.status.curves_version} ${zoom}`, details: run.status.details_version };
  const range = zoom ? { first: zoom[0], last: zoom[1] } : {};
  const [curves, details] = await Promise.all([
    versions.curves !== run.versions.curves && get("curves", { run: run.name, ...range }),
    versions.details !== run.versions.details && get("details", { run: run.name }),
  ]);
  if (curves) Object.assign(run, { curves, lastStep: run.status.step });
  if (details) Object.assign(run, { details, scores: Map.groupBy(details.scores, (s) => `${s.task} ${s.metric}`) });
  run.versions = versions;
  return Boolean(curves || details);
}

function draw() {
  document.documentElement.style.colorScheme = $("#theme").value;
  const settings = {
    filter: $("#filter").value.trim(),
    smoothing: Number($("#smoothing").value),
    log: $("#log").checked,
    trim: $("#trim").checked,
    theme: `${$("#theme").value} ${prefersDark.matches}`,
  };
  const loaded = shown().filter((run) => run.curves);
  drawCharts(loaded, settings, zoom, zoomTo);
  drawTables(loaded, $("#all-keys").checked);
  drawViewers(loaded, settings.theme);
  $("#empty").hidden = shown().length > 0;
  $("#empty").textContent = runs.size ? "Tick a run to show it." : "No runs here yet. They appear as they start.";
}

for (const id of REMEMBERED) {
  const input = $(`#${id}`);
  const property = input.type === "checkbox" ? "checked" : "value";
  input[property] = JSON.parse(localStorage.getItem(id)) ?? input[property];
  input.addEventListener("change", () => localStorage.setItem(id, JSON.stringify(input[property])));
}
for (const id of [...REMEMBERED, "filter", "all-keys"]) $(`#${id}`).addEventListener("input", draw);
prefersDark.addEventListener("change", draw);
document.addEventListener("visibilitychange", refreshNow);
$("#unzoom").addEventListener("click", () => zoomTo(null));
document.documentElement.style.colorScheme = $("#theme").value;

// One refresh at a time, so that a slow answer never replaces a newer one.
for (let hasFailed = false; ; ) {
  isStale = false;
  try {
    if ((await refresh()) || hasFailed) draw();
    drawSidebar([...runs.values()], toggle);
    hasFailed = false;
  } catch (error) {
    console.error(error);
    [hasFailed, isStale] = [true, false];
  }
  $("#status").textContent = hasFailed ? "Cannot refresh. Trying again" : "";
  if (isStale) continue;
  await new Promise((resolve) => {
    wake = resolve;
    if (!document.hidden) setTimeout(resolve, POLL_MS);
  });
}
