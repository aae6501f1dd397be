// Samples and expert load: one step of a run at a time, with a slider that follows the newest.

import { get } from "./api.js";
import { $, channels, element, hideTooltip, inColourOf, runName, showTooltip } from "./elements.js";
import { short, whole } from "./numbers.js";

const CONTENTS = { samples: texts, expert_load: heatMap };

const viewers = { samples: new Map(), expert_load: new Map() };

export function drawViewers(shown, theme) {
  for (const [key, known] of Object.entries(viewers)) {
    const runs = shown.filter((run) => run.details.steps_with[key].length);
    const ids = runs.map((run) => `${run.colour} ${run.name}`);
    if (JSON.stringify(ids) !== JSON.stringify([...known.keys()])) {
      viewers[key] = new Map(ids.map((id, n) => [id, known.get(id) ?? new Viewer(runs[n], key)]));
      $(`#${key} .viewers`).replaceChildren(...[...viewers[key].values()].map((viewer) => viewer.element));
    }
    ids.forEach((id, n) => viewers[key].get(id).update(runs[n], theme));
    $(`#${key}`).hidden = runs.length === 0;
  }
}

class Viewer {
  #label = element("small");
  #drawn = "";

  constructor(run, key) {
    this.key = key;
    const ariaLabel = `Step of ${run.name}'s ${key.replace("_", " ")}`;
    this.slider = element("input", { type: "range", max: 0, ariaLabel, oninput: () => this.#show() });
    this.head = element("div", { className: "stepper" }, runName(run), this.slider, this.#label);
    this.element = inColourOf(run, element("div", { className: "viewer card" }, this.head));
  }

  update(run, theme) {
    Object.assign(this, { run, theme, steps: run.details.steps_with[this.key] });
    const follows = this.slider.value === this.slider.max;
    this.slider.max = this.steps.length - 1;
    if (follows) this.slider.value = this.slider.max;
    this.slider.hidden = this.steps.length === 1;
    this.#show();
  }

  async #show() {
    const step = this.steps[this.slider.value];
    const state = `${step} ${this.theme} ${this.run.versions.details}`;
    if (state === this.#drawn) return;
    this.#drawn = state;
    const row = await get("row", { run: this.run.name, key: this.key, step }).catch(() => null);
    if (state !== this.#drawn) return; // the slider has moved on
    if (!row) {
      this.#drawn = ""; // the run was resumed meanwhile, so the next update asks again
      return;
    }
    this.#label.textContent = `step ${whole(step)}`;
    while (this.head.nextSibling) this.head.nextSibling.remove();
    this.element.append(...CONTENTS[this.key](row[this.key]));
  }
}

function texts(samples) {
  return samples.map((sample) => element("p", {}, sample));
}

function heatMap(shares) {
  const [layers, experts] = [shares.length, shares[0].length];
  const [cold, even, hot] = ["--cold", "--grid", "--hot"].map(channels);
  const canvas = element("canvas", { width: experts, height: layers, onmouseleave: hideTooltip });
  const pixels = shares.flat().flatMap((share) => {
    const excess = Math.min((share ?? 0) * experts - 1, 1);
    return [...(excess < 0 ? cold : hot).map((end, c) => even[c] + (end - even[c]) * Math.abs(excess)), 255];
  });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), experts), 0, 0);
  canvas.onmousemove = ({ offsetX, offsetY, clientX, clientY }) => {
    const cell = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const [layer, expert] = [cell(offsetY / canvas.clientHeight, layers), cell(offsetX / canvas.clientWidth, experts)];
    const share = shares[layer][expert];
    const load = `${short(100 * share, 3)}% of the load, ${short(share * experts, 3)} × even`;
    showTooltip(clientX, clientY, [[element("b", {}, `layer ${layer}, expert ${expert}`), load]]);
  };
  const loads = shares.flat().map((share) => share * experts).sort((a, b) => a - b);
  const range = `${experts} experts, at ${short(loads[0], 2)} to ${short(loads.at(-1), 2)} × even`;
  const side = element("small", {}, `${layers} ${layers === 1 ? "layer" : "layers"}`);
  return [element("div", { className: "heat" }, side, canvas, element("small", {}, range))];
}
