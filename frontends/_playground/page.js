// Runs the conversation and the input box under it.
const DOUBLE_CLICK_MS = 500;
const ENDINGS = {
  length: "Cut off. The model's context is full, so start a new chat.",
  abort: "Cut off by the server.",
};

// A turn is {items, question, reply, thought, summary, ending}. It has no summary while it runs.
let turns = [];
let attached = [];
let running = null; // This is the AbortController of the reply under way.

function save() {
  const chat = { turns, attached, text: $("text").value, detail: $("detail").value };
  $("unsaved").hidden = keepChat(chat);
}

function setAttached(items) {
  attached = items;
  const cards = items.map((item) => {
    const onclick = () => {
      item.forget();
      setAttached(attached.filter((other) => other !== item));
      showError("");
    };
    const ariaLabel = `Remove ${item.name}`;
    const remove = element("button", { type: "button", ariaLabel, onclick }, "×");
    return element("div", {}, item.view, ...(item.paged ? [pagesBox(item)] : []), remove);
  });
  $("attached").replaceChildren(...cards);
  save();
  countAttached();
}

function pagesBox(item) {
  const oninput = ({ target }) => {
    item.choose(target.value);
    save();
  };
  const ariaLabel = `Pages of ${item.name}`;
  return element("input", { value: item.pages, placeholder: "All pages", ariaLabel, oninput });
}

function countAttached() {
  if (!known?.name || known.state !== "ready") return;
  for (const item of attached) item.count(known.key).then(save);
}

function attach(files) {
  setAttached([...attached, ...Array.from(files, Attachment.of)]);
}

// Keep the end of the chat in view, unless the reader has scrolled up.
function following(change) {
  const chat = $("chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

// Add a turn to the chat, and return the function that shows it again after a change.
function addTurn(turn) {
  const div = (className, ...children) => element("div", { className }, ...children);
  const media = div("media", ...turn.items.map((item) => item.view));
  const [text, ending, summary] = [div("text"), div("ending"), div("figures")];
  const [title, thought] = [element("summary"), element("p")];
  const fold = element("details", { className: "thought" }, title, thought);
  const answer = div("assistant", fold, text, ending, summary);
  const show = () => {
    fold.hidden = !turn.thought;
    title.textContent = !turn.thought ? "" : turn.reply || turn.summary !== undefined ? "Thought" : "Thinking…";
    thought.textContent = turn.thought ?? "";
    text.textContent = turn.reply.trimStart();
    ending.textContent = turn.ending ?? "";
    summary.textContent = turn.summary ?? "";
    answer.ariaBusy = turn.summary === undefined ? "true" : null;
  };
  turns.push(turn);
  $("chat").append(div("user", media, div("text", turn.question)), answer);
  show();
  $("chat").scrollTop = $("chat").scrollHeight;
  return () => {
    following(show);
    save();
  };
}

// A question with no answer goes back to be changed, ahead of whatever has been typed since.
// Left in the chat, a bad file would fail every later turn.
function takeBack() {
  const { items, question } = turns.pop();
  for (const node of [...$("chat").children].slice(-2)) node.remove();
  $("text").value = [question, $("text").value].filter(Boolean).join("\n");
  setAttached([...items, ...attached]);
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  const turn = { items: attached, question: $("text").value.trim(), reply: "" };
  if (running || !(turn.question || turn.items.length)) return;
  setRunning(new AbortController());
  const options = { key: apiKey(), detail: $("detail").value, signal: running.signal };
  const update = addTurn(turn);
  $("text").value = "";
  setAttached([]);
  showError("");

  let failure;
  try {
    const { summary, reason } = await streamReply([...turns], options, ({ content, reasoning }) => {
      if (reasoning) turn.thought = (turn.thought ?? "") + reasoning;
      turn.reply += content;
      update();
    });
    Object.assign(turn, { summary, ending: ENDINGS[reason] });
  } catch (error) {
    failure = options.signal.aborted ? null : error;
  }
  setRunning(null);
  if (!turns.includes(turn)) return; // A new chat has begun.
  if (!turn.summary && !turn.reply) {
    takeBack();
    if (failure instanceof Outage) showOutage(failure);
    else if (failure) showError(failure.message);
    return;
  }
  turn.summary ??= failure ? "" : "Stopped";
  if (failure) turn.ending = `Cut off. ${failure.message}.`;
  if (failure instanceof Outage) checkServer();
  update();
}

function restore(chat) {
  const revive = (items) => items.map((item) => new Attachment(item));
  $("text").value = chat.text;
  $("detail").value = chat.detail;
  for (const turn of chat.turns) {
    const unfinished = turn.summary === undefined;
    if (unfinished) Object.assign(turn, { summary: "", ending: "Cut off. The page was reloaded." });
    addTurn({ ...turn, items: revive(turn.items) });
    if (unfinished && !turn.reply) takeBack();
  }
  setAttached([...attached, ...revive(chat.attached)]);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("form").onsubmit(event);
};
$("text").oninput = $("detail").onchange = save;
// Send and Stop share a place, so the second click of a double click would undo the first.
// Not every touch screen counts its taps, so Stop is also ignored for a moment after a click on Send.
$("send").onclick = (event) => {
  if (event.detail > 1) return event.preventDefault();
  $("stop").disabled = true;
  setTimeout(() => ($("stop").disabled = false), DOUBLE_CLICK_MS);
};
$("stop").onclick = (event) => {
  if (event.detail < 2) running?.abort();
};
$("clear").onclick = () => {
  running?.abort();
  for (const item of turns.flatMap((turn) => turn.items)) item.forget();
  turns = [];
  $("chat").replaceChildren();
  showError("");
  save();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
document.addEventListener("dragover", (event) => event.preventDefault());
for (const type of ["drop", "paste"]) {
  document.addEventListener(type, (event) => {
    const { files } = event.dataTransfer ?? event.clipboardData;
    if (!files.length) return;
    event.preventDefault();
    attach(files);
  });
}

document.addEventListener("checked", countAttached);

const kept = keptChat();
if (kept) restore(kept);
forgetOldFiles();
checkServer();
