// Whatever comes from the model, the server or a file goes into the page as text, never as HTML.
const $ = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A screen reader repeats a live region at each write, even of the same words.
function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}
