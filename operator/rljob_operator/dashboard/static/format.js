// Numbers and times in few characters.

const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const plain = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const precise = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
const whole = new Intl.NumberFormat("en");
const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];

const tiny = (value) => value !== 0 && Math.abs(value) < 0.001;
const exponential = (value) => Number(value.toPrecision(3)).toExponential();

export function number(value) {
  if (!Number.isFinite(value)) return NONE;
  if (tiny(value)) return exponential(value);
  // With three digits, 4,999 would pass for exactly 5,000.
  if (Math.abs(value) >= 1000 && Math.abs(value) < 10000) return whole.format(Math.round(value));
  return (Math.abs(value) >= 10000 ? compact : plain).format(value + 0);
}

/** With enough digits to tell neighbouring ticks apart. */
export const tick = (value) => (tiny(value) ? exponential(value) : precise.format(value + 0));

export const count = (value) => (Number.isFinite(value) ? whole.format(value) : NONE);
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
/** Only none and all are written as 0% and 100%. */
export function percent(share) {
  const points = Math.round(100 * share);
  return `${points === 0 && share > 0 ? "< 1" : points === 100 && share < 1 ? "> 99" : points}%`;
}

export const seconds = (value) => (value < 1 ? `${Math.round(1000 * value) || "< 1"} ms` : `${number(value)} s`);

export function duration(total) {
  if (!Number.isFinite(total)) return NONE;
  let rest = Math.max(Math.round(total), 0);
  const amounts = UNITS.map(([unit, size]) => {
    const amount = Math.floor(rest / size);
    rest %= size;
    return amount ? `${amount}${unit}` : "";
  });
  const first = amounts.findIndex(Boolean);
  return first < 0 ? "0s" : amounts.slice(first, first + 2).join(" ").trim();
}

export const age = (time) => duration((Date.now() - Date.parse(time)) / 1000).split(" ")[0];
export const clock = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
