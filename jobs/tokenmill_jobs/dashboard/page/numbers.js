export const whole = (value) => Math.round(value).toLocaleString("en");

export function short(value, digits = 4) {
  if (value == null) return "–";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size >= 1e15 || (size && size < 1e-3)) return rounded.toExponential().replace("+", "");
  const [unit, suffix] = [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e4, "k"]].find(([u]) => size >= u) ?? [];
  return unit ? Number((rounded / (suffix === "k" ? 1e3 : unit)).toPrecision(digits)) + suffix : String(rounded);
}

export function ago(seconds) {
  const [unit, name] = [[86400, "d"], [3600, "h"]].find(([u]) => seconds >= u) ?? [60, "min"];
  return `${Math.floor(seconds / unit)} ${name} ago`;
}

// A line is fitted around each point. Unlike a running mean, that neither lags nor bends the ends.
// The window is a share of the points, so a few validations are left as they are.
export function smoothed(values, strength) {
  const reach = Math.floor(strength ** 1.5 * values.length * 0.1);
  if (!reach) return values;
  return values.map((_, at) => {
    let [total, x, y, xx, xy, least, most] = [0, 0, 0, 0, 0, Infinity, -Infinity];
    for (let d = Math.max(-reach, -at); d <= reach && at + d < values.length; d++) {
      const weight = (1 - (d / (reach + 1)) ** 2) ** 2;
      const value = values[at + d];
      total += weight;
      x += weight * d;
      y += weight * value;
      xx += weight * d * d;
      xy += weight * d * value;
      least = Math.min(least, value);
      most = Math.max(most, value);
    }
    return Math.min(Math.max((xx * y - x * xy) / (total * xx - x * x), least), most);
  });
}

// Round numbers from `least` to `most`, about `count` of them.
export function ticks(least, most, count, isLog) {
  const multiples = (low, high, step) => {
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
  };
  if (isLog && most / least > 8) {
    const [low, high] = [Math.log10(least), Math.log10(most)];
    if (high - low > 2.5) return multiples(low, high, Math.ceil((high - low) / count)).map((p) => 10 ** p);
    const all = multiples(low - 1, high, 1).flatMap((p) => (count / (high - low) > 2.5 ? [1, 2, 5] : [1, 3]).map((m) => m * 10 ** p));
    return all.filter((tick) => tick >= least && tick <= most);
  }
  const rough = (most - least) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  return multiples(least, most, [1, 2, 5, 10].find((m) => m * power * 1.3 >= rough) * power);
}
