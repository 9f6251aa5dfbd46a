// Whatever comes from the model or the server goes into the page as text, never as HTML.
const $ = (id) => document.getElementById(id);
const LOW_DETAIL_FRAMES = 4; // a model's own choice can take minutes on a CPU

let history = [];
let attached = []; // {file, kind, view}
let running = null; // the AbortController of the reply under way
let retry;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) $("key").hidden = false;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}`);
}

async function showModel() {
  clearTimeout(retry);
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id + (model.max_model_len ? "" : " (loading…)");
    if (!model.max_model_len) retry = setTimeout(showModel, 1000);
  } catch (error) {
    $("model").textContent = error.message;
  }
}

function attach(files) {
  for (const file of files) {
    const kind = file.type.match(/^(video|audio)\//)?.[1] ?? "image";
    const src = URL.createObjectURL(file);
    const view = element(kind === "image" ? "img" : kind, { src, alt: file.name, controls: true });
    attached.push({ file, kind, view });
  }
  showAttached();
}

function showAttached() {
  const cards = attached.map((item) => {
    const onclick = () => {
      URL.revokeObjectURL(item.view.src);
      attached = attached.filter((other) => other !== item);
      showAttached();
    };
    const ariaLabel = `Remove ${item.file.name}`;
    return element("div", {}, item.view, element("button", { type: "button", ariaLabel, onclick }, "×"));
  });
  $("attached").replaceChildren(...cards);
}

async function mediaPart({ file, kind }) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return { type: `${kind}_url`, [`${kind}_url`]: { url } };
}

// The detail applies to the whole chat, so that a second question can take a closer look.
function requestBody(messages) {
  const detail = $("detail").value;
  const withDetail = (part) => (part.image_url ? { ...part, detail } : part);
  return JSON.stringify({
    messages: messages.map(({ role, content }) => ({ role, content: content.map(withDetail) })),
    media_io_kwargs: detail === "low" ? { video: { num_frames: LOW_DETAIL_FRAMES } } : null,
    temperature: 0, // the same question gets the same answer, so details can be compared
    stream: true,
    stream_options: { include_usage: true },
  });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function figures(usage, sent, first, last) {
  const words = [`First token ${((first - sent) / 1000).toFixed(2)} s`];
  if (usage.completion_tokens > 1 && last > first) {
    words.push(`${(((usage.completion_tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`);
  }
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [...words, `${cached} of ${usage.prompt_tokens} prompt tokens cached`].join(" · ");
}

async function streamReply(messages, signal, onText) {
  const body = requestBody(messages);
  const sent = performance.now();
  let first, last;
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  let summary = "";
  for await (const { choices, usage } of events(response)) {
    if (usage) {
      summary = figures(usage, sent, first, last);
    } else {
      last = performance.now();
      first ??= last;
      onText(choices[0].delta.content);
    }
  }
  return summary;
}

// Keeps the end of the chat in view, unless the reader has scrolled up.
function following(change) {
  const chat = $("chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  const question = $("text").value.trim();
  if (running || !(question || attached.length)) return;
  const [items, turns, controller] = [attached, history, new AbortController()];
  setRunning(controller);
  attached = [];
  showAttached();
  $("text").value = $("error").textContent = "";

  const media = element("div", { className: "media" }, ...items.map((item) => item.view));
  const asked = element("div", { className: "user" }, media, element("div", { className: "text" }, question));
  const text = element("div", { className: "text" });
  const note = element("div", { className: "figures" });
  const answered = element("div", { className: "assistant", ariaBusy: "true" }, text, note);
  $("chat").append(asked, answered);
  answered.scrollIntoView();

  let message, reply = "", summary = "Stopped";
  try {
    const parts = await Promise.all(items.map(mediaPart));
    message = { role: "user", content: [...parts, { type: "text", text: question }] };
    summary = await streamReply([...turns, message], controller.signal, (more) => {
      reply += more;
      following(() => (text.textContent = reply.trimStart()));
    });
  } catch (error) {
    if (!controller.signal.aborted) $("error").textContent = error.message;
  }
  setRunning(null);
  answered.ariaBusy = null;
  if (turns !== history) return; // a new chat has begun
  if (reply || summary !== "Stopped") {
    following(() => (note.textContent = summary));
    history.push(message, { role: "assistant", content: [{ type: "text", text: reply.trim() }] });
  } else {
    // Nothing came, so the message goes back to be changed. Kept, a bad file would fail every turn.
    asked.remove();
    answered.remove();
    $("text").value ||= question;
    attached = [...items, ...attached];
    showAttached();
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("form").onsubmit(event);
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  history = [];
  for (const view of $("chat").querySelectorAll("[src]")) URL.revokeObjectURL(view.src);
  $("chat").replaceChildren();
  $("error").textContent = "";
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
$("key").onchange = showModel;
document.addEventListener("dragover", (event) => event.preventDefault());
for (const type of ["drop", "paste"]) {
  document.addEventListener(type, (event) => {
    const { files } = event.dataTransfer ?? event.clipboardData;
    if (!files.length) return;
    event.preventDefault();
    attach(files);
  });
}
showModel();
