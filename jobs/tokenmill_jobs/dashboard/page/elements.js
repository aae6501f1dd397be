// Everything from a run reaches the page through `element`, as text.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export function inColourOf(run, made) {
  made.style.setProperty("--run", `var(--run-${run.colour})`);
  return made;
}

export const runName = (run) => inColourOf(run, element("b", { className: "dot" }, run.name));

const probe = document.head.appendChild(element("meta"));

// A canvas cannot read CSS variables, so this gives one's red, green and blue in today's theme.
export function channels(variable) {
  probe.style.color = `var(${variable})`;
  return getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).map(Number);
}

export const colour = (variable, opacity = 1) => `rgba(${channels(variable)},${opacity})`;

export function showTooltip(x, y, rows) {
  const tooltip = $("#tooltip");
  const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  tooltip.replaceChildren(element("table", {}, ...rows.map(row)));
  tooltip.hidden = rows.length === 0;
  const { width, height } = tooltip.getBoundingClientRect();
  const left = x + width + 30 < innerWidth ? x + 14 : Math.max(x - width - 14, 0);
  tooltip.style.translate = `${left}px ${Math.min(y + 14, innerHeight - height)}px`;
}

export function hideTooltip() {
  $("#tooltip").hidden = true;
}
