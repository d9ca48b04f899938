// Changes. Each is confirmed in a dialog, and none is offered to the read-only token.

const dialog = document.querySelector("dialog");
const mayChange = () => !session.status.read_only;

// `change` has a title, a text, the `verb` on its button, any `fields`, and `run`, which gets the
// fields' values. If `run` resolves to content, the dialog shows that instead of closing.
function action(label, change) {
  return mayChange() && html("button", { onclick: () => confirmChange(change), "aria-label": change.title.replace(/\?$/, "") }, label);
}

const closeButton = (text) => html("button", { type: "button", onclick: () => dialog.close() }, text);

function confirmChange({ title, text, verb, isHarmful, fields = () => [], run }) {
  const problem = html("p", { class: "bad", role: "alert" });
  const token = html("input", { name: "token", type: "password", autocomplete: "current-password" });
  const tokenField = fill(field("Admin token, which tailwise admin token prints", token), { hidden: true }, []);
  const button = html("button", { class: isHarmful ? "primary harmful" : "primary" }, verb);

  async function onsubmit(event) {
    event.preventDefault();
    if (token.value) sessionStorage.setItem(TOKEN_KEY, token.value.trim());
    button.disabled = true;
    try {
      const result = await run(Object.fromEntries(new FormData(form)));
      // What it shows may be the only copy, so it also opens a dialog that was closed meanwhile.
      if (result instanceof Node) showInDialog(result);
      else if (form.isConnected) dialog.close();
      reloadSources(true);
    } catch (error) {
      problem.textContent = error.status ? error.message : "The gateway did not answer, so the change may or may not have been made.";
      if (error.status === 401) askForToken();
    }
    button.disabled = false;
  }

  // With tenants, reading may need no token while a change does.
  function askForToken() {
    problem.textContent = token.value ? "That is not the admin token." : "This change needs the admin token.";
    sessionStorage.removeItem(TOKEN_KEY);
    [token.value, tokenField.hidden] = ["", false];
    token.focus();
  }

  const form = html("form", { onsubmit },
    html("h2", { id: "dialog-title" }, title), html("p", {}, text), fields(), tokenField, problem, toolbar(closeButton("Cancel"), button));
  showInDialog(form);
}

function showInDialog(content) {
  dialog.replaceChildren(content);
  if (!dialog.open) dialog.showModal();
}

// It may hold a key.
dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());
