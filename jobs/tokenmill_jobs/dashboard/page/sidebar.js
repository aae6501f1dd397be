// The list of runs, which is also the charts' legend.

import { $, element, inColourOf } from "./elements.js";
import { ago, short, whole } from "./numbers.js";

const LIVE_SECONDS = 60;

const items = new WeakMap();

export function drawSidebar(runs, onToggle) {
  const list = runs.map((run) => {
    if (!items.has(run)) {
      const box = element("input", { type: "checkbox", onchange: () => onToggle(run) });
      items.set(run, element("li", {}, element("label", {}, box, run.name), element("div", { className: "about" })));
    }
    const item = inColourOf(run, items.get(run));
    item.querySelector("input").checked = run.isShown;
    item.lastChild.replaceChildren(...about(run.status).filter(Boolean));
    return item;
  });
  const drawn = $("#runs").children;
  if (list.length !== drawn.length || list.some((item, n) => item !== drawn[n])) $("#runs").replaceChildren(...list);
}

// A run that is not shown has only `idle_s`.
function about({ step, steps, loss, idle_s, share_read, bad_lines, problem }) {
  const line = (className, ...parts) => element("p", { className }, ...parts.map((part) => element("span", {}, part)));
  const isLive = idle_s != null && idle_s < LIVE_SECONDS && !(steps && step >= steps);
  const age = idle_s == null ? "" : idle_s < LIVE_SECONDS ? "just now" : ago(idle_s);
  const when = isLive ? element("span", { className: "live" }, "● live") : age;
  if (step === undefined) return [line("faint", age)];
  if (!step && !problem && !bad_lines) return [line("faint", "no steps yet")];
  const progress = element("div", { className: "progress" });
  progress.style.setProperty("--done", `${(100 * step) / steps}%`);
  return [
    steps && progress,
    line("faint", `step ${whole(step)}${steps ? ` of ${whole(steps)}` : ""}`),
    line("faint", `loss ${short(loss)}`, share_read < 1 ? `reading, ${Math.floor(100 * share_read)}%` : when),
    bad_lines && line("bad", `${whole(bad_lines)} unreadable ${bad_lines === 1 ? "line" : "lines"}`),
    problem && line("bad", problem),
  ];
}
