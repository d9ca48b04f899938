// The pieces that views are made of.

const small = (...parts) => html("small", {}, parts.filter(Boolean).join(" \u00b7 "));
const code = (text) => html("code", {}, text);
const empty = (...parts) => html("p", { class: "empty" }, parts);
const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
const toned = (tone, text) => html("span", { class: tone || null }, text);
const toolbar = (...items) => html("div", { class: "toolbar" }, items);

// A path with each name encoded, as in path`backends/${name}`. It serves for the API and for views.
const path = (parts, ...names) => String.raw({ raw: parts }, ...names.map(encodeURIComponent));

function withQuery(start, fields) {
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => known(value) && value !== "")).toString();
  return query ? `${start}?${query}` : start;
}

const link = (to, ...text) => html("a", { href: `#/${to}` }, text);
const backendLink = (name) => (known(name) ? link(path`backends/${name}`, name) : NONE);
const tenantLink = (name) => (known(name) ? link(path`tenants/${name}`, name) : NONE);
const requestsLink = (filter, text) => link(withQuery("requests", filter), text);

const heading = (title, ...beside) => html("div", { class: "heading" }, html("h1", {}, title), beside);

function card(id, title, note, ...content) {
  return html("section", { id, class: "card", "data-key": id }, title && html("h2", {}, title, " ", note && html("small", {}, note)), content);
}

const tile = (title, value, note) => html("div", { class: "tile" }, html("h3", {}, title), html("strong", {}, value), html("small", {}, note));
const tiles = (id, ...items) => html("div", { id, class: "tiles", "data-key": id }, items);

// Each fact is [name, value]. Those without a value are left out.
function facts(...all) {
  const shown = all.filter(([, value]) => known(value) && value !== false && value !== "" && value !== NONE);
  return html("dl", {}, shown.map(([name, value]) => html("div", { "data-key": name }, html("dt", {}, name), html("dd", {}, value))));
}

function meter(used, limit, warnsAt = 1) {
  if (!limit) return null;
  const bar = html("i", { style: `width: ${Math.min(100, (100 * used) / limit)}%` });
  return html("span", { class: `meter ${used >= warnsAt * limit ? "warn" : "accent"}` }, bar);
}

const useOf = (used, limit) => [known(limit) ? `${count(used)} of ${count(limit)}` : count(used), meter(used, limit)];

// A column is [heading, cell of a row, "text" unless it holds figures]. With the class "stacks",
// each row becomes a card on a narrow screen.
function table(kind, allColumns, rows, keyOfRow = (row) => row.name) {
  const columns = allColumns.filter(Boolean);
  const cell = (row) => ([title, value, align]) => html("td", { class: align, "data-label": title }, value(row));
  const headings = columns.map(([title, , align]) => html("th", { class: align, scope: "col" }, title));
  const body = rows.map((row) => html("tr", { "data-key": keyOfRow(row) }, columns.map(cell(row))));
  const whole = html("table", { class: kind }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
  return html("div", { class: "scroll" }, whole);
}

function findingList(findings) {
  const item = ({ tone, key, text, evidence, action: more }) =>
    html("li", { class: tone, "data-key": key }, html("b", {}, text), " ", html("span", {}, evidence), more && [" ", more]);
  return html("ul", { class: "findings" }, findings.filter(Boolean).map(item));
}

function choice(name, options, chosen, onchange) {
  const option = ([value, text]) => html("option", { value, selected: value === chosen }, text);
  return html("select", { name, onchange }, Object.entries(options).map(option));
}

const field = (label, control) => html("label", {}, html("span", {}, label), control);
