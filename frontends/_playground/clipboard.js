// Copies an answer to the clipboard, and reads the text that is pasted along with files.
const COPIED_MS = 2000;

// Return whether the text was copied.
async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that comes from another machine over plain HTTP has no `navigator.clipboard`.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}

function copyButton(getText) {
  const button = element("button", { type: "button", className: "copy", ariaLive: "polite" }, "Copy");
  let resetTimer;
  button.onclick = async () => {
    const copied = await copyText(getText());
    button.textContent = copied ? "Copied" : "Could not copy";
    clearTimeout(resetTimer);
    resetTimer = setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  };
  return button;
}

// A file manager may add the files' names or paths as text, which the user did not mean to paste.
function textBesideFiles(clipboardData) {
  const text = clipboardData.getData("text/plain");
  const names = Array.from(clipboardData.files, (file) => file.name);
  const namesFile = (line) => names.includes(line.replace(/^(\/|file:|[A-Z]:\\)(.*[/\\])?/, ""));
  return text.trim().split(/[\r\n]+/).every(namesFile) ? "" : text;
}
