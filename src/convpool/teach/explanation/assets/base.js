// The scripts only display. Every number was computed when the page was written.

const $ = (id) => document.getElementById(id);
const bytes = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

const packed = new Blob([bytes($("contents").textContent)]).stream();
const contents = await new Response(packed.pipeThrough(new DecompressionStream("gzip"))).json();

// In a notebook, the frame around the page fits it, and a long page scrolls inside.
if (window.frameElement) {
  new ResizeObserver(() => {
    frameElement.style.height = `${Math.min(document.body.offsetHeight + 4, 860)}px`;
  }).observe(document.body);
}
