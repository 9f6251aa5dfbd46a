// Shows an answer as Markdown while it streams. The server parses it, and sends a tree of elements.
const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 blockquote ul ol li pre hr table thead tbody tr th td em strong s code small".split(" "),
);
const MAX_CHARACTERS = 1 << 16; // This is the server's limit.
// More text can change the last block, and can join it to the one before, as "2" does when "." follows.
const OPEN_BLOCKS = 2;
const MIN_PAUSE_MS = 50;
const PAUSE_PER_CPU_MS = 10; // Parsing then takes at most a tenth of the server's time.
const MAX_ATTEMPTS = 3;

let lastParse = Promise.resolve();

// Parse one text at a time, so that a long chat leaves the browser's other connections free.
function parseInTurn(text) {
  const parse = lastParse.then(() => parseMarkdown(text, apiKey()));
  lastParse = parse.catch(() => null);
  return parse;
}

function buildNode(node) {
  if (typeof node === "string") return new Text(node);
  const built = element(TAGS.has(node.tag) ? node.tag : "span");
  for (const child of node.children) built.append(buildNode(child));
  if (node.align) built.className = `align-${node.align}`;
  if (node.start !== undefined) {
    built.start = node.start;
    built.style.paddingLeft = `${String(node.start).length + 3}ch`; // The answer may be just "2024."
  }
  return built;
}

function offsetOfLine(text, line) {
  let offset = 0;
  for (let passed = 0; passed < line; passed++) offset = text.indexOf("\n", offset) + 1;
  return offset;
}

// Only the open end of an answer is parsed again. Text that cannot be parsed is shown as it is.
class MarkdownView {
  node = element("div", { className: "text markdown" });
  #text = "";
  #blocks = [];
  #numSettled = 0; // This many blocks can no longer change.
  #numShown = 0; // This many of those are in the page in their final form.
  #openOffset = 0; // The blocks after the settled ones start here in the text.
  #parsedLength = 0;
  #parsing = false;
  #plain = true; // This says whether text is shown before it has been parsed.
  #refused = false; // This says whether the rest of the text costs too much to parse.

  constructor(text) {
    this.#setText(text);
    this.#draw();
  }

  // Show `text`, which must begin with the text that was shown before.
  extend(text) {
    const isFirst = !this.#text;
    this.#setText(text);
    if (isFirst) this.#plain = false;
    if (this.#plain) this.#draw();
    this.parse();
  }

  async parse() {
    if (this.#parsing) return;
    this.#parsing = true;
    let numFailures = 0;
    while (!this.#refused && numFailures < MAX_ATTEMPTS && this.#parsedLength < this.#text.length) {
      let pause = RETRY_MS;
      try {
        pause = await this.#parseOpenEnd();
      } catch (error) {
        numFailures++;
        this.#refused = !(error instanceof Outage);
        this.#plain = true;
      }
      this.#draw();
      await new Promise((resume) => setTimeout(resume, pause));
    }
    this.#parsing = false;
  }

  #setText(text) {
    this.#text = text.trimStart().replace(/\r\n?/g, "\n");
  }

  // Return the milliseconds to wait before the next parse.
  async #parseOpenEnd() {
    const source = this.#text.slice(this.#openOffset, this.#openOffset + MAX_CHARACTERS);
    const end = this.#openOffset + source.length;
    if (end === this.#parsedLength) throw new Error("The open blocks are too long to parse.");
    const { blocks, seconds } = await parseInTurn(source);
    this.#blocks = [...this.#blocks.slice(0, this.#numSettled), ...blocks.map((block) => block.element)];
    this.#parsedLength = end;
    if (blocks.length > OPEN_BLOCKS) {
      this.#numSettled = this.#blocks.length - OPEN_BLOCKS;
      this.#openOffset += offsetOfLine(source, blocks.at(-OPEN_BLOCKS).line);
    }
    if (end === this.#text.length) this.#plain = false;
    return Math.max(MIN_PAUSE_MS, seconds * 1000 * PAUSE_PER_CPU_MS);
  }

  #draw = () => {
    const wanted = this.#blocks.slice(this.#numShown).map(buildNode);
    const rest = this.#text.slice(this.#parsedLength);
    if (this.#plain && rest) wanted.push(element("p", {}, rest));
    const complete = patchChildren(this.node, wanted, this.#numShown);
    if (complete) this.#numShown = this.#numSettled;
    else document.addEventListener("selectionchange", this.#draw, { once: true });
  };
}
