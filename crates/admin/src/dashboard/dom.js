"use strict";
// Elements and number formats. Strings only ever become text nodes, never markup.

const NONE = "\u2013";
const byId = (id) => document.getElementById(id);
const known = (value) => value !== null && value !== undefined;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (known(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => known(child) && child !== false));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const small = (...parts) => html("small", {}, parts.filter(Boolean).join(" \u00b7 "));
const code = (text) => html("code", {}, text);
const empty = (...parts) => html("p", { class: "empty" }, parts);
const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
const toned = (tone, text) => html("span", { class: tone || null }, text);

function figure(value) {
  if (!known(value)) return NONE;
  const digits = Math.abs(value) >= 100 || value === 0 ? 0 : Math.abs(value) >= 1 ? 1 : 2;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

const count = (value) => (known(value) ? Math.round(value).toLocaleString("en") : NONE);
const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const percent = (share) => (known(share) ? `${Math.round(share * 100)}%` : NONE);
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

// Rounded down, so that a near miss never reads as the target itself.
const attainment = (share) => (known(share) ? `${Math.floor(share * 1e4 + 1e-6) / 100}%` : NONE);
const decidedAttainment = (row) => (row.slo_held === null && row.slo_unjudged_cancelled ? "undecided" : attainment(row.slo_attainment));

function time(ms) {
  if (!known(ms)) return NONE;
  return Math.abs(ms) >= 1000 ? `${figure(ms / 1000)} s` : `${figure(ms)} ms`;
}

// Throughput never stands without what gives it meaning.
function inContext(row) {
  const lengths = `${count(row.mean_prompt_tokens)} tokens in, ${count(row.mean_output_tokens)} out`;
  return `${figure(row.mean_concurrency)} at once, ${figure(row.per_user_tokens_per_s)} tok/s each; ${lengths}`;
}

function meter(used, limit) {
  if (!limit) return null;
  const bar = html("i", {});
  bar.style.width = `${Math.min(100, (100 * used) / limit)}%`;
  return html("span", { class: `meter ${used >= limit ? "warn" : "accent"}` }, bar);
}

// A column is [heading, cell of a row, "text" unless it holds figures]. With the class "stacks",
// each row becomes a card on a narrow screen.
function table(kind, columns, rows, detailOf = () => null) {
  const cell = (row) => ([heading, value, align]) => html("td", { class: align, "data-label": heading }, value(row));
  const detail = (content) => content && html("tr", { class: "detail" }, html("td", { colspan: columns.length }, content));
  const headings = columns.map(([heading, , align]) => html("th", { class: align, scope: "col" }, heading));
  const body = rows.map((row) => [html("tr", {}, columns.map(cell(row))), detail(detailOf(row))]);
  const whole = html("table", { class: kind }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
  return html("div", { class: "scroll" }, whole);
}

function findingList(findings) {
  const item = ({ tone, text, evidence, action }) =>
    html("li", { class: tone }, html("b", {}, text), " ", html("span", {}, evidence), action && [" ", action]);
  return html("ul", { class: "findings" }, findings.map(item));
}
