// Shows the state of the server and the API key, and clears an error when its cause has passed.
const RETRY_MS = 1000;
const TYPING_MS = 300;
const STATES = {
  loading: "The model is loading",
  draining: "The server is shutting down",
  dead: "The server has failed",
  unreachable: "The server cannot be reached",
};

let timer;
let checks = 0;
// This is {state, key, name} at the last check. The name is null if the key was refused.
let known = null;
let outage = null; // This is the outage that the error line is about.
let remedyControls = []; // Using one of these controls may end the cause of the error.

const apiKey = () => $("key").value.trim();

function showError(message, controls = []) {
  outage = null;
  remedyControls = controls;
  write("error", message);
}

function clearErrorAbout(control) {
  if (remedyControls.includes(control)) showError("");
}

function showOutage(error) {
  showError(error.message);
  outage = error;
  known = null;
  checkServer();
}

function checkServerIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(checkServer, milliseconds);
}

async function look() {
  const [key, state] = [apiKey(), await health()];
  if (state === "unreachable") return { state };
  // Unlike a health check, asking for the name leaves a line in the server's log.
  if (known?.state === state && known.key === key) return known;
  return modelName(key).then((name) => ({ state, key, name }), () => ({ state: "unreachable" }));
}

async function checkServer() {
  clearTimeout(timer);
  const check = ++checks;
  const found = await look();
  if (check !== checks) return; // A later check has started.
  const first = !known;
  const { state, key, name } = (known = found);
  write("model", STATES[state] ?? name ?? "");
  const refusedKey = name === null && (key ? "Wrong API key" : "This server needs an API key");
  if (refusedKey) $("access").hidden = false;
  if (name !== undefined) {
    write("verdict", refusedKey || (key ? "Key accepted" : ""));
    $("key").ariaInvalid = String(Boolean(refusedKey && key));
  }
  if (outage) {
    // If all is well straight after the failure, only the failure itself can explain it.
    const trouble = refusedKey || STATES[state] || (first && outage.message);
    if (trouble) write("error", `${trouble}. Your message is back in the box.`);
    else showError("");
  }
  document.dispatchEvent(new Event("checked"));
  if (state !== "ready" || outage) checkServerIn(RETRY_MS * (state === "ready" ? 5 : 1));
}

$("key").oninput = () => checkServerIn(TYPING_MS);
$("key").onchange = checkServer;
