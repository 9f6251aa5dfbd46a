// Talks to the server. Paths are relative, so that the page also works under a proxy's prefix.
const LOW_DETAIL_FRAMES = 4; // The model's default can take minutes on a CPU.
const LONGEST_BODY = 500 << 20; // A browser's strings end at about 512 MiB.
const PROBE_MS = 10_000;

async function reach(path, options) {
  try {
    return await fetch(path, { cache: "no-store", ...options });
  } catch {
    throw new Outage("The connection to the server was lost");
  }
}

function authorization(key) {
  // A header holds bytes, and fetch would throw at a character such as a curly quote.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { authorization: `Bearer ${bytes}` } : {};
}

// Return "ready", "loading", "draining", "dead" or "unreachable".
async function health() {
  try {
    const response = await reach("health", { signal: AbortSignal.timeout(PROBE_MS) });
    return (await response.json()).status ?? "unreachable";
  } catch {
    return "unreachable";
  }
}

// Return the model's name, or null if the key is refused.
async function modelName(key) {
  const options = { headers: authorization(key), signal: AbortSignal.timeout(PROBE_MS) };
  const response = await reach("v1/models", options);
  return response.status === 401 ? null : (await response.json()).data[0].id;
}

// Return {blocks, seconds}. After an outage, the same text is worth sending again.
async function parseMarkdown(text, key) {
  const headers = { "content-type": "application/json", ...authorization(key) };
  const body = JSON.stringify({ text });
  const signal = AbortSignal.timeout(PROBE_MS);
  const response = await reach("playground/markdown", { method: "POST", headers, body, signal });
  const mayPass = response.ok || response.status >= 500 || [401, 408, 429].includes(response.status);
  if (!mayPass) throw new Error(`The server answered ${response.status}`);
  const parsed = await response.json().catch(() => null);
  if (!parsed?.blocks) throw new Outage(`The server answered ${response.status}`);
  return parsed;
}

function mebibytes(bytes) {
  return `${Number((bytes / 2 ** 20).toFixed(2))} MiB`;
}

// Check sizes before the upload, as a browser reports a refusal midway as a lost connection.
async function checkSizes(turns, signal) {
  const items = turns.flatMap((turn) => turn.items);
  if (!items.length) return;
  const { headers } = await reach(location.pathname, { method: "HEAD", signal });
  const limit = (name) => Number(headers.get(name)) || Infinity;
  const maxItemBytes = limit("x-max-media-bytes");
  const maxBodyBytes = limit("x-max-body-bytes");
  const maxTotalBytes = (Math.min(maxBodyBytes, LONGEST_BODY) * 3) / 4; // Base64 adds a third.
  const totalCause = maxBodyBytes < LONGEST_BODY ? "max_body_bytes leaves room for" : "a browser can send";
  let total = 0;
  for (const item of items) {
    const { label, size } = item;
    total += size;
    if (size > Math.min(maxItemBytes, maxTotalBytes)) {
      const cause =
        maxItemBytes < maxTotalBytes
          ? `max_media_bytes allows ${mebibytes(maxItemBytes)}`
          : `${totalCause} ${mebibytes(maxTotalBytes)}`;
      throw refusalOfFile(item, `is too large to send: it is ${mebibytes(size)}, and ${cause}`, turns);
    }
    if (total > maxTotalBytes) {
      throw new Refusal(
        `With ${label}, this chat's files are too large to send: they are ${mebibytes(total)}, ` +
          `and ${totalCause} ${mebibytes(maxTotalBytes)}`,
        fewerFiles(turns),
      );
    }
  }
}

// Return the page count, or undefined if the server cannot say. Sending the file then shows why.
async function countPages(item, key) {
  await checkSizes([{ items: [item] }]);
  const content = [{ type: "file", file: { url: await item.dataUri(), pages: "1", detail: "low" } }];
  const headers = { "content-type": "application/json", ...authorization(key) };
  const body = JSON.stringify({ messages: [{ role: "user", content }] });
  const response = await reach("tokenize", { method: "POST", headers, body });
  return (await response.json()).page_counts?.[0];
}

// The detail applies to the whole chat, so that a second question can take a closer look.
async function requestBody(turns, detail) {
  const read = (item) =>
    item.dataUri().catch((error) => {
      throw refusalOfFile(item, error.message, turns);
    });
  const part = async (item) => ({
    type: `${item.kind}_url`,
    [`${item.kind}_url`]: { url: await read(item) },
    ...(item.kind === "image" && { detail, pages: item.pages || undefined }),
  });
  const messages = [];
  for (const { items, question, reply, thought } of turns) {
    const parts = await Promise.all(items.map(part));
    messages.push(
      { role: "user", content: [...parts, { type: "text", text: question }] },
      { role: "assistant", content: [{ type: "text", text: reply.trim() }], reasoning: thought },
    );
  }
  return JSON.stringify({
    messages: messages.slice(0, -1),
    media_io_kwargs: detail === "low" ? { video: { num_frames: LOW_DETAIL_FRAMES } } : null,
    temperature: 0, // The same question gets the same answer, so details can be compared.
    stream: true,
    stream_options: { include_usage: true },
  });
}

async function refusal(response, turns, detail) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered ${status}`;
  if ([401, 502, 503].includes(status)) return new Outage(message);
  if (status === 413 && !error?.param) {
    return new Refusal(error?.message ?? "The chat is too large to send", fewerFiles(turns));
  }
  return inUsersWords({ ...error, message }, turns, detail);
}

async function* events(response, turns, detail) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Outage("The connection to the server was lost");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error?.code === "unavailable") {
        throw new Outage(`The server stopped (${event.error.message})`);
      }
      if (event.error) throw inUsersWords(event.error, turns, detail);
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

// Stream the answer to the last of `turns`. Return the reply's figures, and why it ended.
async function streamReply(turns, { key, detail, signal }, onDelta) {
  await checkSizes(turns, signal);
  const body = await requestBody(turns, detail);
  const headers = { "content-type": "application/json", ...authorization(key) };
  const sent = performance.now();
  const response = await reach("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!response.ok) throw await refusal(response, turns, detail);
  let first, last, summary, reason;
  for await (const { choices, usage } of events(response, turns, detail)) {
    if (usage) {
      summary = figures(usage, sent, first, last);
      if (response.headers.has("x-scaled-media")) summary += " · media scaled down to fit";
      if (response.headers.has("x-dropped-frames")) summary += ", with frames dropped";
    } else {
      last = performance.now();
      first ??= last;
      reason = choices[0].finish_reason;
      onDelta(choices[0].delta);
    }
  }
  return { summary, reason };
}
