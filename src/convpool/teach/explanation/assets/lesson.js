const state = { op: contents.op, view: contents.view, step: 0, timer: null };
let scene, view; // those on show
let cells = new Map(); // from a cell's number to its element

const tab = () => contents.ops[state.op];
const sceneAt = (chosen) => tab().scenes[Object.values(chosen).join("|")];
const termsOf = (step) => step.lines.flatMap((line) => line.terms);
const litBy = (step) => [...termsOf(step).flat(), ...step.also];

function choice(group, text, pressed, choose) {
  const button = make("button", "", text);
  button.id = `${group} ${text}`.replaceAll(" ", "-");
  button.setAttribute("aria-pressed", pressed);
  button.onclick = () => {
    choose();
    state.step = 0;
    draw();
    $(button.id).focus(); // on the button that has taken this one's place
  };
  return button;
}

function drawSetting([name, values]) {
  const { chosen } = tab();
  const buttons = values.map((value) => {
    const button = choice(name, value, value === chosen[name], () => (chosen[name] = value));
    button.setAttribute("aria-label", `${name} ${value}`);
    button.classList.toggle("unfit", "problem" in sceneAt({ ...chosen, [name]: value }));
    return button;
  });
  return make("div", "setting", name, make("div", "buttons", ...buttons));
}

function draw() {
  scene = sceneAt(tab().chosen);
  const views = scene.views ?? [];
  view = views.find((each) => each.key === state.view) ?? views[0];
  $("title").textContent = tab().name;
  $("ops").replaceChildren(
    ...Object.entries(contents.ops).map(([op, { name }]) =>
      choice("op", name, op === state.op, () => (state.op = op)),
    ),
  );
  $("views").replaceChildren(
    ...views.map((each) => choice("view", each.name, each === view, () => (state.view = each.key))),
  );
  $("settings").replaceChildren(...Object.entries(tab().choices).map(drawSetting));
  $("problem").textContent = `Nothing to draw at this setting: ${scene.problem}.`;
  $("problem").hidden = Boolean(view);
  $("scene").hidden = !view;
  if (!view) return play(false);

  cells = new Map();
  $("caption").textContent = view.caption;
  $("formula").replaceChildren(...scene.formula.map((line) => make("p", "", line)));
  $("board").replaceChildren(...view.columns.map(drawColumn));
  $("slider").max = view.steps.length - 1;
  fit();
  show(state.step);
}

function drawColumn({ heading, grids }) {
  const planes = make("div", "planes", ...grids.map(drawGrid));
  return make("div", `column ${grids[0].role}`, make("h2", "", heading), planes);
}

function drawGrid({ name, role, first, height, width, padding }) {
  const texts = scene.texts.slice(first, first + height * width);
  const grid = make("div", "grid");
  // Numbers share a size of type, but for the rare long one, which shrinks alone.
  const usual = Math.min(5, Math.max(...texts.map((text) => text.length)));
  grid.style.gridTemplateColumns = `repeat(${width}, var(--cell))`;
  texts.forEach((text, offset) => {
    const number = first + offset;
    const cell = make("div", padding.includes(number) ? "cell padding" : "cell", text);
    cell.dataset.role = role;
    cell.style.fontSize = `calc(var(--cell) * ${Math.min(0.58, 1.42 / Math.max(usual, text.length))})`;
    cell.onpointermove = () => state.timer || point(number);
    cell.onclick = () => (play(false), point(number));
    cells.set(number, cell);
    grid.append(cell);
  });
  const plane = make("div", "", make("div", "name", name), grid);
  plane.dataset.name = name;
  return plane;
}

// The largest cells with which the columns stand side by side, and if it may be, on one screen.
function fit() {
  const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
  const board = $("board");
  const sum = (numbers) => numbers.reduce((a, b) => a + b);
  const long = [...cells.values()].some((cell) => cell.textContent.length > 4);
  const least = (long ? 2 : 1.2) * rem;
  const room = (window.frameElement ? 720 : innerHeight) - board.offsetTop - 2.3 * rem;
  const across = sum(view.columns.map(({ grids }) => grids[0].width));
  const sizes = view.columns.map(
    ({ grids }) => (room - 1.5 * rem * grids.length) / sum(grids.map((grid) => grid.height)),
  );
  $("scene").classList.toggle("crowded", across * least > 0.45 * innerWidth);
  const wide = (board.clientWidth - 1.2 * rem * view.columns.length) / across;
  const narrow = matchMedia("(max-width: 760px)").matches;
  const size = Math.min(wide, 3.8 * rem, ...(narrow ? [] : sizes)) - 1;
  board.style.setProperty("--cell", `${Math.floor(Math.max(size, least))}px`);
}

function drawLine({ label, before, terms, joint, after }, step) {
  const sum = make("div", "sum", before);
  terms.forEach((term, place) => {
    const factors = term.flatMap((number, at) => {
      const cell = cells.get(number);
      const followsSign = at > 0 || (place > 0 && joint === " + ");
      const text = scene.texts[number];
      const factor = make("span", `factor ${cell.dataset.role}`);
      factor.textContent = followsSign && text.startsWith("−") ? `(${text})` : text;
      factor.classList.toggle("padding", cell.matches(".padding"));
      factor.classList.toggle("winner", step.winners.includes(number));
      return at ? ["×", factor] : [factor];
    });
    sum.append(place ? joint : "", make("span", "term", ...factors));
  });
  sum.append(make("b", "", after.replace("= ", "=\u00a0")));
  return [make("div", "faint small", label), sum];
}

function show(index) {
  state.step = (index + view.steps.length) % view.steps.length;
  const step = view.steps[state.step];
  const lit = new Set([step.cell, ...litBy(step)]);
  for (const [number, cell] of cells) {
    cell.classList.toggle("lit", lit.has(number));
    cell.classList.toggle("subject", number === step.cell);
    cell.classList.toggle("winner", step.winners.includes(number));
  }
  $("step").textContent = step.title;
  $("lines").replaceChildren(...step.lines.flatMap((line) => drawLine(line, step)));
  $("conclusion").textContent = step.conclusion;
  $("slider").value = state.step;
  $("count").textContent = `${state.step + 1} / ${view.steps.length}`;
}

// Show a cell's own step. Failing that, the nearest step that has it in the middle of a line.
function point(number) {
  const remoteness = (step) => {
    if (step.cell === number) return -1;
    const lists = [...step.lines.map((line) => line.terms), step.also.map((cell) => [cell])];
    const offCentre = lists.map((terms) => {
      const place = terms.findIndex((term) => term.includes(number));
      return place < 0 ? Infinity : Math.abs(place - (terms.length - 1) / 2);
    });
    return Math.min(...offCentre);
  };
  const [best] = view.steps
    .map((step, index) => ({ index, far: remoteness(step) }))
    .filter(({ far }) => far < Infinity)
    .sort((a, b) => a.far - b.far || Math.abs(a.index - state.step) - Math.abs(b.index - state.step));
  if (best && best.index !== state.step) show(best.index);
}

function play(on) {
  clearInterval(state.timer);
  state.timer = on ? setInterval(() => show(state.step + 1), 1000) : null;
  $("play").textContent = on ? "Pause" : "Play";
  $("conclusion").ariaLive = on ? "off" : "polite";
}

function go(index) {
  play(false);
  show(index);
}

const KEYS = {
  ArrowRight: () => go(state.step + 1),
  ArrowLeft: () => go(state.step - 1),
  Home: () => go(0),
  End: () => go(-1),
  " ": () => play(!state.timer),
};
$("previous").onclick = KEYS.ArrowLeft;
$("next").onclick = KEYS.ArrowRight;
$("play").onclick = KEYS[" "];
$("slider").oninput = (event) => go(event.target.valueAsNumber);
onresize = () => view && fit();
onkeydown = (event) => {
  // The space bar presses a button that has the focus, unless that one is pressed already.
  const presses = event.key === " " && event.target.matches("button:not([aria-pressed=true])");
  if (!view || !KEYS[event.key] || presses || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
draw();
