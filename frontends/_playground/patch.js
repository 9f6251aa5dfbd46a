// Brings nodes up to date in place, because replacing a node would drop a selection in it.
// A change that would remove either end of the selection is left undone, and false is returned.

function holdsEndOfSelection(node, afterOffset = -1) {
  const { isCollapsed, anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  if (isCollapsed) return false;
  const holdsAnchor = node.contains(anchorNode) && anchorOffset > afterOffset;
  const holdsFocus = node.contains(focusNode) && focusOffset > afterOffset;
  return holdsAnchor || holdsFocus;
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return true;
  let numSame = 0;
  while (numSame < old.length && old[numSame] === text[numSame]) numSame++;
  if (holdsEndOfSelection(node, numSame)) return false;
  node.replaceData(numSame, old.length - numSame, text.slice(numSame));
  return true;
}

function patchNode(node, wanted) {
  if (node instanceof Text && wanted instanceof Text) return patchText(node, wanted.data);
  if (node.isEqualNode(wanted)) return true;
  const sameTagAndAttributes = node.cloneNode().isEqualNode(wanted.cloneNode());
  if (sameTagAndAttributes) return patchChildren(node, [...wanted.childNodes]);
  if (holdsEndOfSelection(node)) return false;
  node.replaceWith(wanted);
  return true;
}

// Make the children of `parent`, from the index `first` on, equal to the `wanted` nodes.
function patchChildren(parent, wanted, first = 0) {
  const children = [...parent.childNodes].slice(first);
  for (const [index, node] of wanted.entries()) {
    if (index >= children.length) {
      parent.append(node);
      continue;
    }
    // What follows a node that is out of date could repeat its text, so it waits too.
    const patched = patchNode(children[index], node);
    if (!patched) return false;
  }
  for (const extra of children.slice(wanted.length)) {
    if (holdsEndOfSelection(extra)) return false;
    extra.remove();
  }
  return true;
}

// Set an element's text, and keep a selection in the part of it that stays.
function growText(parent, text) {
  patchChildren(parent, text ? [new Text(text)] : []);
}
