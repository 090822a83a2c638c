// Whatever the server or the model says reaches the page as text nodes, never as markup.

const $ = (selector, root = document) => root.querySelector(selector);
const whole = (number) => Math.round(number).toLocaleString("en");
const rate = (number) => (number && number < 100 ? number.toFixed(1) : whole(number));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// The server. Paths are relative, so that a proxy may put it under a prefix.

let key = sessionStorage.getItem("kp-key");

async function call(path, options = {}) {
  const sent = key;
  const headers = { ...options.headers, ...(sent && { Authorization: `Bearer ${sent}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && sent === key && $("#unlock").hidden) {
    $("#key-label").textContent = sent ? "That key was refused; try again." : "This server needs its API key.";
    $("#unlock").hidden = false;
    $("#key").focus();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  sessionStorage.setItem("kp-key", key);
  event.target.reset();
  event.target.hidden = true;
  $("#prompt").focus();
  refresh();
});

/** The JSON of each server-sent event. A stream that just ends is a failure, not an answer. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

// Chat

let messages = [];
let answering = null; // the AbortController of the answer under way
let framePending = false;

function requestBody(conversation) {
  const system = $("#system").value.trim();
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  return JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...conversation] : conversation,
    temperature: number($("#temperature")),
    max_tokens: number($("#max-tokens")),
    stream: true,
    stream_options: { include_usage: true },
  });
}

/** Nodes for a finished answer: fenced code, inline code and bold stand out, and the rest stays as written. */
function formatted(text) {
  const parts = text.split(/\n*^```.*\n([^]*?)\n```$\n*|`([^`\n]+)`|\*\*(\S[^*\n]*)\*\*/m);
  const tags = [null, "pre", "code", "strong"]; // split gives plain text, then the three groups, and so on
  return parts.flatMap((part, i) => (part ? (i % 4 ? element(tags[i % 4], part) : part) : []));
}

/** Make a change to the log, and follow its end unless the reader has scrolled away. */
function following(change) {
  // Measuring lays the whole answer out. Once a token, that would freeze the page under a fast stream.
  if (!framePending) {
    const log = $("#log");
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    framePending = true;
    requestAnimationFrame(() => {
      framePending = false;
      if (atEnd) log.scrollTop = log.scrollHeight;
    });
  }
  change();
}

/** Stream an answer into its view. Returns the line that goes under it. */
async function stream(conversation, view, signal) {
  const start = performance.now();
  const headers = { "Content-Type": "application/json" };
  const body = requestBody(conversation);
  let first, usage, reason;
  for await (const chunk of events(await call("v1/chat/completions", { method: "POST", headers, body, signal }))) {
    const { content, reasoning_content: reasoning } = chunk.choices[0]?.delta ?? {};
    reason ??= chunk.choices[0]?.finish_reason;
    usage = chunk.usage ?? usage;
    if (!content && !reasoning) continue;
    first ??= performance.now();
    following(() => {
      if (reasoning) {
        $(".reasoning", view).hidden = false;
        $(".reasoning div", view).append(reasoning);
      }
      if (content) $(".text", view).append(content);
    });
  }
  const tokens = usage.completion_tokens;
  return [
    `${whole(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
    first && tokens > 1 && `${rate((1000 * (tokens - 1)) / Math.max(performance.now() - first, 1))} a second`,
    first && `first after ${((first - start) / 1000).toFixed(2)} s`,
    reason === "length" && "cut at the limit on tokens",
  ].filter(Boolean).join(" · ");
}

function setAnswering(controller) {
  answering = controller;
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
}

async function send(content) {
  const chat = messages; // "New chat" replaces the list, and this turn then ends in the old one
  const question = { role: "user", content };
  const view = $("#answer").content.firstElementChild.cloneNode(true);
  view.ariaBusy = "true";
  $("#log").append(element("article", content, "user"), view);
  $("#log").scrollTop = $("#log").scrollHeight;
  setAnswering(new AbortController());
  let ending = "";
  let failure = "";
  try {
    ending = await stream([...chat, question], view, answering.signal);
  } catch (error) {
    if (answering.signal.aborted) ending = "stopped";
    else failure = error instanceof TypeError ? "The server cannot be reached." : error.message;
  }
  const text = $(".text", view).textContent;
  // A turn that failed is left out of the conversation, and its question is offered again.
  if (failure) $("#prompt").value ||= content;
  else if (text) chat.push(question, { role: "assistant", content: text });
  following(() => {
    $(".text", view).replaceChildren(...formatted(text.trim()));
    Object.assign($(".error", view), { textContent: failure, hidden: !failure });
    $(".ending", view).textContent = ending;
    view.ariaBusy = "false";
  });
  setAnswering(null);
}

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("#prompt").value;
  if (answering || !content.trim()) return;
  $("#prompt").value = "";
  $("#prompt").focus();
  send(content);
});
// The browser can point at a bad setting only if it is in sight.
$("#settings").addEventListener("invalid", () => ($("#settings").open = true), { capture: true });
$("#prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
});
$("#stop").addEventListener("click", () => answering?.abort());
$("#new-chat").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  $("#log").replaceChildren();
  $("#prompt").focus();
});

// Heat maps

const AXIS = { left: 26, bottom: 16 }; // pixels for the labels

/** Each count over their mean; NaN if all are zero. */
function shares(counts) {
  const mean = sum(counts) / counts.length;
  return counts.map((count) => count / mean);
}

/** A row for each worker or expert, since there may be hundreds and a page scrolls down; a column a layer. */
class HeatMap {
  constructor(figure, noun) {
    Object.assign(this, { noun, canvas: $("canvas", figure), output: $("output", figure), pointer: null });
    for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
      this.canvas.addEventListener(type, (event) => {
        this.pointer = type === "pointerleave" ? null : [event.offsetX, event.offsetY];
        this.describe();
      });
    }
  }

  /** counts: [layers][rows]. */
  draw(counts) {
    const [layers, rows] = [counts.length, counts[0].length];
    this.counts = counts;
    this.shares = counts.map(shares);
    const width = this.canvas.clientWidth;
    const [across, down] = [(width - AXIS.left) / layers, Math.max(3, Math.min(24, Math.floor(192 / rows)))];
    this.cell = [across, down];
    const height = rows * down + AXIS.bottom;
    const pixels = (length) => Math.round(length * devicePixelRatio);
    Object.assign(this.canvas, { width: pixels(width), height: pixels(height) });
    this.canvas.style.height = `${height}px`;

    const style = getComputedStyle(this.canvas);
    const colour = (name) => style.getPropertyValue(name).trim();
    const channels = (name) => colour(name).match(/\w\w/g).map((hex) => parseInt(hex, 16));
    const [idle, even, busy] = ["--idle", "--even", "--busy"].map(channels);
    const shade = (share) => {
      const [far, weight] = [share < 1 ? idle : busy, Math.min(Math.abs(share - 1), 1)];
      return `rgb(${even.map((channel, i) => Math.round(channel + (far[i] - channel) * weight))})`;
    };
    const pen = this.canvas.getContext("2d");
    const gap = Math.min(across, down) >= 6 ? 1 : 0;
    const empty = colour("--page");
    this.shares.forEach((layer, column) => {
      const [left, right] = [column, column + 1].map((edge) => pixels(AXIS.left + edge * across));
      layer.forEach((share, row) => {
        const [top, bottom] = [pixels(row * down), pixels((row + 1) * down)];
        pen.fillStyle = Number.isNaN(share) ? empty : shade(share);
        pen.fillRect(left, top, right - left - gap, bottom - top - gap);
      });
    });

    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { fillStyle: colour("--quiet"), font: `10px ${style.fontFamily}`, textBaseline: "middle" });
    const every = (room, size) => 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
    pen.fillText("layer", 0, height - 6);
    pen.textAlign = "center";
    for (let column = 0; column < layers; column += every(28, across)) {
      pen.fillText(column, AXIS.left + (column + 0.5) * across, height - 6);
    }
    pen.textAlign = "right";
    for (let row = 0; row < rows; row += every(20, down)) {
      pen.fillText(row, AXIS.left - 5, Math.max(5, (row + 0.5) * down));
    }
    this.describe();
  }

  /** The cell under the pointer, or else what is busiest. */
  describe() {
    const [x, y] = this.pointer ?? [-1, -1];
    const [layer, row] = [Math.floor((x - AXIS.left) / this.cell[0]), Math.floor(y / this.cell[1])];
    const share = this.shares[layer]?.[row];
    this.output.value =
      share >= 0
        ? `${this.noun} ${row}, layer ${layer}: ${whole(this.counts[layer][row])} (${share.toFixed(2)}×)`
        : this.busiest();
  }

  /** A worker is the same one in every layer, so its load adds up. An expert is not. */
  busiest() {
    const totals = this.counts[0].map((_, row) => sum(this.counts.map((layer) => layer[row])));
    if (!sum(totals)) return "no tokens routed";
    const groups = this.noun === "worker" ? [shares(totals)] : this.shares;
    const peaks = groups.map((group) => Math.max(...group) || 0);
    const most = Math.max(...peaks);
    if (most < 1.005) return "even";
    const layer = peaks.indexOf(most);
    const place = `${this.noun} ${groups[layer].indexOf(most)}${groups.length > 1 ? `, layer ${layer}` : ""}`;
    return `busiest: ${place} (${most.toFixed(2)}×)`;
  }
}

// Figures

const TREND_SECONDS = 60;
const RECENT_SECONDS = 10;
const RATE_SECONDS = 2.5; // a step of a large model may outlast one poll
const maps = { by_worker: new HeatMap($("#by-worker"), "worker"), by_expert: new HeatMap($("#by-expert"), "expert") };
let samples = []; // the last minute's answers from /stats, each with its time and speed

const oldestWithin = (seconds) => samples.find((sample) => sample.time >= samples.at(-1).time - seconds);

/** Writing the same text again would end a selection, and make a screen reader repeat it. */
function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

function drawMaps() {
  if (!samples.length) return;
  const load = samples.at(-1).expert_load;
  $("#no-experts").hidden = Boolean(load);
  $("#maps").hidden = $("#period").hidden = !load;
  if (!load) return;
  const before = $("#period").value === "recent" ? oldestWithin(RECENT_SECONDS).expert_load : null;
  for (const [name, map] of Object.entries(maps)) {
    map.draw(load[name].map((layer, i) => layer.map((count, j) => Math.max(count - (before?.[name][i][j] ?? 0), 0))));
  }
}

function show(stats) {
  const time = performance.now() / 1000;
  if (stats.generated_tokens < samples.at(-1)?.generated_tokens) samples = []; // the server started again
  samples = [...samples.filter((sample) => sample.time > time - TREND_SECONDS), Object.assign(stats, { time })];
  const before = oldestWithin(RATE_SECONDS);
  const speed = (count) => Math.max((count(stats) - count(before)) / (time - before.time) || 0, 0);
  stats.speed = speed((sample) => sample.generated_tokens);
  const peak = Math.max(...samples.map((sample) => sample.speed));

  const hits = Math.round((100 * stats.cached_tokens) / stats.prompt_tokens);
  const texts = {
    generated: rate(stats.speed),
    prefilled: rate(speed((sample) => sample.prompt_tokens - sample.cached_tokens)),
    peak: rate(peak),
    running: whole(stats.running),
    waiting: whole(stats.waiting),
    preemptions: whole(stats.preemptions),
    held: whole(stats.held_tokens),
    reusable: whole(stats.reusable_tokens),
    free: whole(stats.cache_tokens - stats.held_tokens - stats.reusable_tokens),
    hits: stats.prompt_tokens ? `tokens · ${hits}% hit rate` : "tokens",
  };
  for (const [id, text] of Object.entries(texts)) setText(`#${id}`, text);
  for (const part of ["held", "reusable"]) {
    $(`#${part}-bar`).style.width = `${(100 * stats[`${part}_tokens`]) / stats.cache_tokens || 0}%`;
  }
  const points = samples.map((sample) => [TREND_SECONDS + sample.time - time, 1 - (sample.speed / peak || 0)]);
  $("#trend polyline").setAttribute("points", points.join(" "));
  $("#trend polygon").setAttribute("points", [[points[0][0], 1], ...points, [TREND_SECONDS, 1]].join(" "));
  drawMaps();
}

async function refresh() {
  const stats = await call("stats", { signal: AbortSignal.timeout(30_000) })
    .then((response) => response.json())
    .catch(() => null);
  const state = stats?.state ?? ($("#unlock").hidden ? "unreachable" : "locked");
  setText("#state", state === "ok" ? "ready" : state);
  $("#state").classList.toggle("well", state === "ok");
  $("aside").classList.toggle("stale", state !== "ok");
  if (stats) {
    setText("#model", stats.model);
    document.title = `${stats.model} · kp`;
  }
  if (state === "ok") show(stats); // otherwise there may be no engine to give figures
}

async function poll() {
  try {
    if (!document.hidden && $("#unlock").hidden) await refresh();
  } finally {
    setTimeout(poll, 1000);
  }
}

$("#period").addEventListener("change", drawMaps);
addEventListener("resize", drawMaps);
poll();
