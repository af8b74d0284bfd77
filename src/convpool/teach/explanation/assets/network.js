const NEGATIVE = [29, 95, 196];
const POSITIVE = [176, 48, 0];
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// Planes arrive as {shape, data, peak}: float32 numbers, and the largest size among them.
function plane(planes, index) {
  planes.numbers ??= new Float32Array(bytes(planes.data).buffer);
  const [height, width] = planes.shape.slice(-2);
  return planes.numbers.subarray(index * height * width, (index + 1) * height * width);
}

function paint(planes, colourAt) {
  const canvas = make("canvas", "");
  [canvas.height, canvas.width] = planes.shape.slice(-2);
  const image = new ImageData(canvas.width, canvas.height);
  image.data.fill(255);
  for (let at = 0; at < canvas.width * canvas.height; at++) {
    image.data.set(colourAt(at), 4 * at);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function signed(planes, index) {
  const numbers = plane(planes, index);
  return paint(planes, (at) => {
    const depth = Math.min(Math.abs(numbers[at]) / planes.peak, 1) ** 0.75;
    return (numbers[at] < 0 ? NEGATIVE : POSITIVE).map((level) => 255 + (level - 255) * depth);
  });
}

// Three planes as red, green and blue, or one as grey. `low` is black and `high` is white.
function photograph(planes, indices, low, high) {
  const channels = indices.map((index) => plane(planes, index));
  return paint(planes, (at) => channels.map((numbers) => (255 * (numbers[at] - low)) / (high - low)));
}

function box([top, bottom], [left, right], [height, width]) {
  const element = make("div", "box");
  const shares = [top / height, 1 - right / width, 1 - bottom / height, left / width];
  element.style.inset = shares.map((share) => `${100 * share}%`).join(" ");
  return element;
}

const { image, layers, classes } = contents;
const picture = photograph(image, image.shape[0] === 3 ? [0, 1, 2] : [0, 0, 0], ...contents.levels);

function inspect(layer, index, row, column) {
  const { maps, kernels, field } = layer;
  const size = maps.shape.slice(-2);
  const value = Number(plane(maps, index)[row * size[1] + column].toPrecision(3));
  const place = layer.flat ? column : [index, row, column].join(", ");
  $("unit").textContent = `${layer.name}, unit [${place}] = ${String(value).replace("-", "−")}`;
  $("map").textContent = layer.flat ? "" : `Feature map ${index}`;
  const zoomed = [signed(maps, index), box([row, row + 1], [column, column + 1], size)];
  $("zoom").replaceChildren(...(layer.flat ? [] : zoomed));

  $("image").replaceChildren(picture);
  $("field").textContent = layer.sees;
  if (field) {
    const [rows, columns] = [field.rows[row], field.columns[column]];
    if (rows[0] < rows[1] && columns[0] < columns[1]) {
      $("image").append(box(rows, columns, image.shape.slice(-2)));
      $("field").append(
        ` Here: rows ${rows[0]} to ${rows[1] - 1}, columns ${columns[0]} to ${columns[1] - 1}.`,
      );
    } else $("field").append(" Here it lies wholly in padding.");
  }

  $("weights").hidden = !kernels;
  if (kernels) {
    const depth = kernels.shape[1];
    $("kernel").textContent = `Kernel ${index}, ${layer.slices}`;
    $("slices").replaceChildren(
      ...Array.from({ length: depth }, (_, channel) => signed(kernels, index * depth + channel)),
    );
  }
}

function drawKernel(kernels, index) {
  const first = index * kernels.shape[1];
  const canvas =
    kernels.shape[1] === 3
      ? photograph(kernels, [first, first + 1, first + 2], -kernels.peak, kernels.peak)
      : signed(kernels, first);
  canvas.className = "weights";
  return canvas;
}

function drawMap(layer, index) {
  const canvas = signed(layer.maps, index);
  const { height, width } = canvas;
  let [row, column] = [height >> 1, width >> 1];
  const choose = (i, j) => {
    row = Math.max(0, Math.min(height - 1, Math.floor(i)));
    column = Math.max(0, Math.min(width - 1, Math.floor(j)));
    document.querySelector(".chosen")?.classList.remove("chosen");
    canvas.classList.add("chosen");
    inspect(layer, index, row, column);
  };
  canvas.className = layer.flat ? "map strip" : "map";
  canvas.tabIndex = 0;
  canvas.ariaLabel = `${layer.name}, map ${index}`;
  canvas.onfocus = () => choose(row, column);
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
    choose((offsetY / canvas.clientHeight) * height, (offsetX / canvas.clientWidth) * width);
  canvas.onkeydown = (event) => {
    if (!MOVES[event.key]) return;
    event.preventDefault();
    choose(row + MOVES[event.key][0], column + MOVES[event.key][1]);
  };
  return canvas;
}

function drawLayer(layer) {
  const count = layer.maps.shape[0];
  const tiles = make("div", "tiles");
  tiles.style.setProperty("--tile", layer.flat ? "100%" : count > 16 ? "2.8rem" : "6rem");
  for (let index = 0; index < count; index++) {
    const kernel = layer.kernels ? [drawKernel(layer.kernels, index)] : [];
    tiles.append(make("div", "tile", ...kernel, drawMap(layer, index)));
  }
  const heading = make("h2", "", layer.name, make("span", "faint", ` ${layer.about}`));
  return make("section", "layer", heading, tiles);
}

function drawClass({ name, percent }) {
  const bar = make("div", "bar");
  bar.style.width = percent;
  return [make("span", "", name), bar, make("span", "", percent)];
}

$("input").textContent = `Input, ${image.shape.join("×")}`;
$("answer").hidden = !classes.length;
$("classes").append(...classes.flatMap(drawClass));
$("layers").append(...layers.map(drawLayer));
document.querySelector(".map").onfocus();
