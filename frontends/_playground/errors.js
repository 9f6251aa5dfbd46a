// Words an error for the user, with advice that names the page's own controls.

// An outage says nothing about the question: there is no connection, no key, or no model just now.
class Outage extends Error {}

// A remedy is {words, controls}. A control is "text", "detail", an attachment or its Pages box.
// The error is shown until one of its remedies' controls is used.
class Refusal extends Error {
  constructor(cause, remedies) {
    const advice = remedies.map((remedy) => remedy.words).join(", or ");
    super(advice ? `${cause}. ${capitalised(advice)}.` : cause);
    this.controls = remedies.flatMap((remedy) => remedy.controls);
  }
}

const NEW_CHAT = { words: "press New chat", controls: [] };
const LOW_DETAIL = { words: "set Detail to Low", controls: ["detail"] };
const SHORTER_MESSAGE = { words: "shorten your message", controls: ["text"] };
// These endings of the server's messages advise a change to a request's fields.
const API_ADVICE = /; (choose fewer with `pages`|send a smaller one).*/;
// On a phone, this part would push the advice out of view.
const CONTEXT_ARITHMETIC = /, as .* maximum context length is (\d+) tokens/;

const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

// Only the last turn's files come back to the input box. An earlier one goes only with the chat.
function removalOf(item, turns) {
  if (!turns.at(-1).items.includes(item)) return NEW_CHAT;
  return { words: "remove it with ×", controls: [item] };
}

function refusalOfFile(item, cause, turns) {
  return new Refusal(`${item.label} ${cause}`, [removalOf(item, turns)]);
}

// Return the ways to send fewer files.
function fewerFiles(turns) {
  const { items } = turns.at(-1);
  const remedies = [];
  if (items.length) remedies.push({ words: "remove a file with ×", controls: items });
  if (turns.slice(0, -1).some((turn) => turn.items.length)) remedies.push(NEW_CHAT);
  return remedies;
}

// Return the ways to make a chat fit the model's context, or the limit on its pages.
function shorterChat(turns, detail, { blamed, countsTokens }) {
  const { items, question } = turns.at(-1);
  const documents = items.filter((item) => item.hasSeveralPages);
  const remedies = [];
  if (documents.includes(blamed)) {
    const controls = [blamed.pagesBox, ...items];
    remedies.push({ words: "choose fewer pages in its Pages box", controls });
  } else if (documents.length) {
    const controls = [...documents.map((item) => item.pagesBox), ...items];
    remedies.push({ words: `choose fewer pages in the Pages box of ${documents[0].label}`, controls });
  } else if (items.length) {
    remedies.push({ words: "remove a file with ×", controls: items });
  }
  const hasVisuals = turns.some((turn) => turn.items.some((item) => item.kind !== "audio"));
  if (countsTokens && detail === "high" && hasVisuals) remedies.push(LOW_DETAIL);
  // A new chat would cost the conversation, and the document could still be too long.
  if (documents.includes(blamed)) return remedies;
  if (countsTokens && question) remedies.push(SHORTER_MESSAGE);
  if (turns.length > 1) remedies.push(NEW_CHAT);
  return remedies;
}

// Reword the server's error, which names fields of a request that the user has never seen.
function inUsersWords({ message, param, code }, turns, detail) {
  if (code === "overloaded") return new Refusal(capitalised(message), [{ words: "press Send again", controls: [] }]);
  if (!param?.startsWith("messages")) return new Refusal(message, []);
  const [, index, number] = param.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const blamed = turns[index / 2]?.items[number];
  const reason = message
    .replace(`${param}: `, param.endsWith(".pages") ? "its Pages box " : "")
    .replace(/^pages asks/, "its Pages box asks")
    .replace("a request may hold", "a chat may hold")
    .replace(CONTEXT_ARITHMETIC, " for the model's context of $1 tokens")
    .replace(API_ADVICE, "");
  const cause = blamed ? `${blamed.label}: ${reason}` : capitalised(reason);

  const countsTokens = code === "context_length_exceeded";
  if (countsTokens || reason.startsWith("the document has")) {
    return new Refusal(cause, shorterChat(turns, detail, { blamed, countsTokens }));
  }
  if (reason.startsWith("a chat may hold")) return new Refusal(cause, fewerFiles(turns));
  if (!blamed) return new Refusal(cause, []);
  const remedies = [removalOf(blamed, turns)];
  const isAboutPages = /^(its Pages box|page \d+:)/.test(reason);
  if (isAboutPages && turns.at(-1).items.includes(blamed)) {
    return new Refusal(cause, [{ words: "change the pages", controls: [blamed.pagesBox] }, ...remedies]);
  }
  if (message.includes("send a smaller one") && detail === "high") remedies.unshift(LOW_DETAIL);
  return new Refusal(cause, remedies);
}
