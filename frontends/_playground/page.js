// Runs the conversation and the input box under it.
const DOUBLE_CLICK_MS = 500;
const DOUBLE_TAP_PX = 24;
const ENDINGS = {
  length: "Cut off. The model's context is full, so press New chat to go on.",
  abort: "Cut off by the server.",
};

// A turn is {items, question, reply, thought, summary, ending}. It has no summary while it runs.
let turns = [];
let attached = [];
let running = null; // This is the AbortController of the reply under way.
let lastRemoval = null; // This is the click that last removed an attachment.
const answerViews = new WeakMap(); // Each turn has a MarkdownView.

function save() {
  const chat = { turns, attached, text: $("text").value, detail: $("detail").value };
  $("unsaved").hidden = keepChat(chat);
}

function setAttached(items) {
  attached = items;
  $("attached").replaceChildren(...items.map(attachmentCard));
  save();
  countAttached();
}

function attachmentCard(item) {
  const card = element("div", {}, item.view);
  if (item.paged) {
    item.pagesBox.oninput = () => {
      item.choose(item.pagesBox.value);
      clearErrorAbout(item.pagesBox);
      save();
    };
    card.append(element("label", {}, "Pages ", item.pagesBox));
  }
  const onclick = (click) => {
    if (repeatsRemoval(click)) return;
    lastRemoval = click;
    item.forget();
    setAttached(attached.filter((other) => other !== item));
    clearErrorAbout(item);
  };
  card.append(element("button", { type: "button", ariaLabel: `Remove ${item.name}`, onclick }, "×"));
  return card;
}

// The next file's × moves under the pointer, where the second click of a double click would hit it.
// Not every touch screen counts its taps, so the time and the place are compared too.
function repeatsRemoval(click) {
  const byKeyboard = click.detail === 0;
  if (byKeyboard || !lastRemoval) return false;
  const soon = click.timeStamp - lastRemoval.timeStamp < DOUBLE_CLICK_MS;
  const near = Math.hypot(click.x - lastRemoval.x, click.y - lastRemoval.y) < DOUBLE_TAP_PX;
  return click.detail > 1 || (soon && near);
}

function countAttached() {
  if (!known?.name || known.state !== "ready") return;
  for (const item of attached) item.count(known.key).then(save);
}

function attach(files) {
  lastRemoval = null;
  setAttached([...attached, ...Array.from(files, Attachment.of)]);
}

// A restored answer is plain text until the server is ready and has accepted the key.
function parseAnswers() {
  if (!known?.name || known.state !== "ready") return;
  for (const turn of [...turns].reverse()) answerViews.get(turn).parse();
}

function thoughtTitle(turn) {
  if (!turn.thought) return "";
  return turn.reply || turn.summary !== undefined ? "Thought" : "Thinking…";
}

// Add a turn to the chat, and return the function that shows it again after a change.
function addTurn(turn) {
  const div = (className, ...children) => element("div", { className }, ...children);
  const media = div("media", ...turn.items.map((item) => item.view));
  const question = div("user", media, div("text", turn.question));
  const title = element("summary");
  const thought = element("p");
  const fold = element("details", { className: "thought" }, title, thought);
  const view = new MarkdownView(turn.reply);
  const ending = div("ending");
  const summary = div("figures");
  const copy = copyButton(() => turn.reply.trim());
  const answer = div("assistant", fold, view.node, ending, div("footer", copy, summary));
  const show = () => {
    fold.hidden = !turn.thought;
    growText(title, thoughtTitle(turn));
    growText(thought, turn.thought);
    growText(ending, turn.ending);
    growText(summary, turn.summary);
    copy.hidden = !turn.reply.trim();
    answer.ariaBusy = turn.summary === undefined ? "true" : null;
  };
  turns.push(turn);
  answerViews.set(turn, view);
  $("chat").append(question, answer);
  chatSizes.observe(question);
  chatSizes.observe(answer);
  show();
  followEnd();
  return () => {
    view.extend(turn.reply);
    show();
    save();
  };
}

function removeFromChat(nodes) {
  for (const node of nodes) {
    chatSizes.unobserve(node);
    node.remove();
  }
}

// A question with no answer goes back to be changed, ahead of whatever has been typed since.
// Left in the chat, a bad file would fail every later turn.
function takeBack() {
  const { items, question } = turns.pop();
  removeFromChat([...$("chat").children].slice(-2));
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
    else if (failure) showError(failure.message, failure.controls);
    return;
  }
  turn.summary ??= failure ? "" : "Stopped";
  if (failure) turn.ending = `Cut off. ${failure.message.replace(/\.$/, "")}.`;
  if (failure instanceof Outage) checkServer();
  update();
}

function startNewChat() {
  running?.abort();
  for (const item of turns.flatMap((turn) => turn.items)) item.forget();
  turns = [];
  removeFromChat([...$("chat").children]);
  showError("");
  save();
}

function restore(chat) {
  const stored = [...chat.turns.flatMap((turn) => turn.items), ...chat.attached];
  holdFiles(stored.map((item) => item.id));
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
for (const id of ["text", "detail"]) {
  $(id).oninput = () => {
    clearErrorAbout(id);
    save();
  };
}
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
  if (turns.length) $("confirm").showModal();
  else startNewChat();
};
$("keep").onclick = () => $("confirm").close();
$("delete").onclick = (event) => {
  if (event.detail > 1) return; // On a small screen, a double click on New chat could land here.
  $("confirm").close();
  startNewChat();
  $("text").focus();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
document.addEventListener("paste", (event) => {
  const { clipboardData } = event;
  if (!clipboardData.files.length) return;
  event.preventDefault();
  const text = textBesideFiles(clipboardData);
  if (text) {
    $("text").focus();
    document.execCommand("insertText", false, text); // Unlike setting the value, this can be undone.
  }
  attach(clipboardData.files);
});

document.addEventListener("checked", countAttached);
document.addEventListener("checked", parseAnswers);

const storedChat = keptChat();
if (storedChat) restore(storedChat);
forgetOldFiles();
checkServer();
