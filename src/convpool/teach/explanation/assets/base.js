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

// In a notebook, the frame around the page grows to hold it.
if (window.frameElement) {
  new ResizeObserver(() => {
    frameElement.style.height = `${document.body.offsetHeight + 4}px`;
  }).observe(document.body);
}
