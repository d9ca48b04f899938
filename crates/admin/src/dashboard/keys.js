// Makes, changes and removes tenants and their keys.

const KEYS_PER_PAGE = 100;
const KEY_TONES = { active: "good", expired: "idle", revoked: "idle" };
const TENANT_LIMITS = { max_concurrency: "Requests at once", requests_per_minute: "Requests a minute", tokens_per_minute: "Tokens a minute" };
const BUDGET_PERIODS = { day: "Day", week: "Week", month: "Month" };

function tenantFields(settings) {
  const number = (name, value, step = 1) => html("input", { name, value, type: "number", min: step === 1 ? 1 : 0, step, placeholder: "no limit" });
  return html("div", { class: "fields" },
    Object.entries(TENANT_LIMITS).map(([name, label]) => field(label, number(name, settings[name]))),
    field("Budget in tokens", number("tokens", settings.budget?.tokens)),
    field("Budget in cost", number("cost", settings.budget?.cost, "any")),
    field("Budget for each", choice("period", BUDGET_PERIODS, settings.budget?.period ?? "month")));
}

// A PUT replaces the whole tenant, so the settings that the form lacks are sent as they were.
function putTenant(name, settings, values) {
  const number = (key) => (values[key] === "" ? undefined : Number(values[key]));
  const limits = Object.fromEntries(Object.keys(TENANT_LIMITS).map((key) => [key, number(key)]));
  const budget = values.tokens || values.cost ? { tokens: number("tokens"), cost: number("cost"), period: values.period } : undefined;
  return api(path`tenants/${name}`, "PUT", { ...settings, ...limits, budget });
}

function newTenantAction() {
  async function run(values) {
    const name = values.name.trim();
    const exists = await api(path`tenants/${name}`).then(() => true, (error) => (error.status === 404 ? false : Promise.reject(error)));
    if (exists) throw Object.assign(new Error("A tenant has this name already."), { status: 409 });
    await putTenant(name, {}, values);
    go(path`tenants/${name}`);
  }
  const fields = () => [field("Name", html("input", { name: "name", required: true, pattern: ".*\\S.*", autocomplete: "off" })), tenantFields({})];
  return action("New tenant", { title: "New tenant", text: "It has no key until you make one.", verb: "Make tenant", fields, run });
}

function editTenantAction({ name, settings }) {
  const text = "They apply at once, on every replica.";
  return action("Change limits", { title: `Change the limits of ${name}`, text, verb: "Save", fields: () => tenantFields(settings), run: (values) => putTenant(name, settings, values) });
}

function removeTenantAction({ name }) {
  const text = "All of its keys stop working, for good. Its records stay in the journal.";
  const run = () => api(path`tenants/${name}`, "DELETE").then(() => go("tenants"));
  return action("Remove", { title: `Remove ${name}?`, text, verb: "Remove", isHarmful: true, run });
}

function newKeyAction(tenant) {
  const fields = () => [
    field("Name", html("input", { name: "name", placeholder: "none", autocomplete: "off" })),
    field("Expires at the start of this day, in UTC", html("input", { name: "expires", type: "date" })),
  ];
  async function run({ name, expires }) {
    const { key } = await api(path`tenants/${tenant}/keys`, "POST", { name: name || undefined, expires_at: expires ? `${expires}T00:00:00Z` : undefined });
    const shown = html("code", { id: "new-key" }, key);
    // The clipboard is there only on https and on loopback.
    const copy = (event) => navigator.clipboard.writeText(key).then(() => (event.target.textContent = "Copied"), () => getSelection().selectAllChildren(shown));
    return html("form", {},
      html("h2", { id: "dialog-title" }, "Copy the key now"), html("p", {}, "This is the only time that it is shown. The gateway keeps only its hash."), shown,
      toolbar(navigator.clipboard && html("button", { type: "button", class: "primary", onclick: copy }, "Copy"), closeButton("Done")));
  }
  return action("New key", { title: `New key for ${tenant}`, text: "It works at once, and is shown only once.", verb: "Make key", fields, run });
}

function revokeAction(tenant, { id, name, state }) {
  const run = () => api(path`tenants/${tenant}/keys/${id}`, "DELETE");
  return state === "active" && action("Revoke", { title: `Revoke ${name ?? id}?`, text: "It stops working on every replica, for good.", verb: "Revoke", isHarmful: true, run });
}

function keyList({ name, source, keys: inFile }, after) {
  if (source !== "api") return html("p", { class: "quiet" }, `The config file has this tenant and its ${plural(inFile, "key")}, so change them there.`);
  const at = (seconds) => (known(seconds) ? clock(seconds) : toned("quiet", "never"));
  return using(withQuery(path`tenants/${name}/keys`, { limit: KEYS_PER_PAGE, after }), ({ keys, next }) => [
    keys.length ? table("stacks", [
      ["Key", (it) => [it.name && html("b", {}, it.name), html("small", {}, code(it.id))], "text"],
      ["State", (it) => pill(KEY_TONES[it.state], it.state), "text"],
      ["Made", (it) => at(it.created_at)],
      ["Last used", (it) => at(it.last_used_at)],
      ["Expires", (it) => at(it.expires_at)],
      mayChange() && ["", (it) => revokeAction(name, it)],
    ], keys, (it) => it.id) : empty("It has no key, so nobody can call as this tenant."),
    toolbar(newKeyAction(name), known(next) && link(withQuery(path`tenants/${name}`, { after: next }), "More keys")),
  ]);
}
