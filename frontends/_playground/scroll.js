// Keeps the end of the chat in view, unless the reader has scrolled up.
// Sizes are watched, as the end also moves when an image loads or the input box grows.
const NEAR_END_PX = 40;

let following = true;
let selecting = false; // Text must not move under a mouse that is selecting it.
let lastScrollTop = 0;

function distanceToEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("chat");
  return scrollHeight - scrollTop - clientHeight;
}

function followEnd() {
  following = true;
  $("chat").scrollTop = $("chat").scrollHeight;
  lastScrollTop = $("chat").scrollTop;
}

const chatSizes = new ResizeObserver(() => {
  const atEnd = distanceToEnd() <= 1;
  if (atEnd || (following && !selecting)) followEnd();
});
chatSizes.observe($("chat"));

$("chat").onscroll = () => {
  const { scrollTop } = $("chat");
  if (scrollTop < lastScrollTop && distanceToEnd() > 1) following = false;
  if (scrollTop > lastScrollTop && distanceToEnd() < NEAR_END_PX) following = true;
  lastScrollTop = scrollTop;
};
// A finished thought is read from its start, which following the end would push out of view.
$("chat").onclick = ({ target }) => {
  if (target.matches(".assistant:not([aria-busy]) summary")) following = false;
};
$("chat").onpointerdown = ({ button, pointerType }) => {
  selecting = button === 0 && pointerType === "mouse";
};
for (const type of ["pointerup", "pointercancel"]) {
  document.addEventListener(type, () => (selecting = false));
}
// A video's own controls swallow the release of the button.
document.addEventListener("pointermove", ({ buttons }) => {
  if (!buttons) selecting = false;
});
