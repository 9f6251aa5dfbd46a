// An attachment holds a file's preview and its bytes for a request. Its JSON has its public fields.
// A browser takes a file's type from the system, which may not know these.
const VIDEO_NAMES = /\.(mp4|m4v|mov|mkv|webm|avi|ogv|wmv|flv|mpe?g)$/i;
const DOCUMENTS = /[./](pdf|tiff?)$/i; // This matches a name or a type.

class Attachment {
  #file;
  #view;
  #url;
  #dataUri;
  #caption;
  #pagesBox;
  #countedWith; // This is the API key of the last attempt to count the pages.

  static of(file) {
    const { name, size, type } = file;
    const kind = type.match(/^(video|audio)\//)?.[1] ?? (VIDEO_NAMES.test(name) ? "video" : "image");
    const [id, copy] = keepFile(file);
    const paged = DOCUMENTS.test(name) || DOCUMENTS.test(type);
    return new Attachment({ id, name, size, kind, paged }, copy);
  }

  constructor({ id, name, size, kind, paged, pageCount, pages }, file = keptFile(id)) {
    Object.assign(this, { id, name, size, kind, paged, pageCount });
    this.#file = Promise.resolve(file);
    if (paged) {
      this.#caption = element("span", { className: "pages" });
      const title = element("span", { className: "name" }, name);
      this.#view = element("div", { className: "preview", title: name }, title, this.#caption);
      this.choose(pages);
      const ariaLabel = `Pages of ${name}`;
      this.#pagesBox = element("input", { value: this.pages, placeholder: "All", ariaLabel });
      return;
    }
    // The model reads formats that a browser cannot show.
    const onerror = () => preview.replaceWith(element("span", { className: "name" }, name));
    const preview = element(kind === "image" ? "img" : kind, { alt: name, controls: true, onerror });
    this.#view = element("div", { className: "preview", title: name }, preview);
    this.#file.then((found) => {
      if (found) preview.src = this.#url = URL.createObjectURL(found);
      else onerror();
    });
  }

  // Return a short name for an error, in which a long one would crowd out the cause.
  get label() {
    const letters = [...this.name];
    if (letters.length > 60) letters.splice(36, letters.length - 56, "…");
    return letters.join("");
  }

  get view() {
    return this.#view;
  }

  get pagesBox() {
    return this.#pagesBox;
  }

  // Say whether more than one page may be sent. The count is not always known.
  get hasSeveralPages() {
    return this.paged && this.pageCount !== 1 && !/^\d+$/.test(this.pages);
  }

  // The user may choose some of a document's pages, such as "1-3,7". An empty choice means all.
  choose(pages = "") {
    this.pages = pages.trim();
    const count = this.pageCount ? `${this.pageCount} page${this.pageCount > 1 ? "s" : ""}` : "";
    this.#caption.textContent = [this.pages, count].filter(Boolean).join(" of ");
  }

  async count(key) {
    if (!this.paged || this.pageCount || this.#countedWith === key) return;
    this.#countedWith = key;
    this.pageCount = await countPages(this, key).catch(() => null);
    this.choose(this.pages);
  }

  // An error's message here is a sentence about the file, without the file's name.
  async dataUri() {
    const file = await this.#file;
    return (this.#dataUri ??= await new Promise((resolve, reject) => {
      const fail = (why) => reject(new Error(why));
      if (!file) return fail("was not kept by this browser");
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => fail("cannot be read: it has moved or changed, or is a folder");
      reader.readAsDataURL(file);
    }));
  }

  async forget() {
    await this.#file; // Otherwise the file could be stored after it is removed.
    URL.revokeObjectURL(this.#url);
    releaseFile(this.id);
  }
}
