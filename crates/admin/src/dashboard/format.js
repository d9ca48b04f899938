// Numbers and times as text.

const NONE = "\u2013";

function figure(value) {
  if (!known(value)) return NONE;
  const digits = Math.abs(value) >= 100 || value === 0 ? 0 : Math.abs(value) >= 1 ? 1 : 2;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

const count = (value) => (known(value) ? Math.round(value).toLocaleString("en") : NONE);
const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const percent = (share) => (known(share) ? `${Math.round(share * 100)}%` : NONE);
const rate = (tokens) => (known(tokens) ? `${figure(tokens)} tok/s` : NONE);
const spaced = (name) => name.replaceAll("_", " ");

// Prices have no currency. A cost of less than a cent still shows.
function money(value) {
  if (!known(value)) return NONE;
  return value.toLocaleString("en", value && Math.abs(value) < 0.1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });
}

// Rounded down, so that a near miss never reads as the target itself.
const attainment = (share) => (known(share) ? `${Math.floor(share * 1e4 + 1e-6) / 100}%` : NONE);
const decidedAttainment = (row) => (row.slo_held === null && row.slo_unjudged_cancelled ? "undecided" : attainment(row.slo_attainment));

function time(ms) {
  if (!known(ms)) return NONE;
  return Math.abs(ms) >= 1000 ? `${figure(ms / 1000)} s` : `${figure(ms)} ms`;
}

function span(seconds) {
  const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find((it) => seconds >= 2 * it[1]) ?? [];
  return unit ? plural(Math.floor(seconds / size), unit) : `${Math.max(1, Math.round(seconds))} s`;
}

// In the reader's time zone, with the date unless it is today.
function clock(seconds) {
  const [date, today] = [new Date(seconds * 1000), new Date()];
  if (date.toDateString() === today.toDateString()) return date.toLocaleTimeString("en-GB");
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  return date.toLocaleString("en-GB", { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
}

// By the gateway's clock, since the reader's may be off.
const ago = (seconds) => `${span(session.status.now - seconds)} ago`;
const when = (seconds) => `${clock(seconds)} (${ago(seconds)})`;

// Throughput never stands without what gives it meaning.
function inContext(row) {
  const lengths = `${count(row.mean_prompt_tokens)} tokens in, ${count(row.mean_output_tokens)} out`;
  return `${figure(row.mean_concurrency)} at once, ${figure(row.per_user_tokens_per_s)} tok/s each; ${lengths}`;
}
