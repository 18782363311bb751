// The review page.
import { $, call, make, percent, row } from "./page.js";

const decisions = []; // This tab's, for undoing.
const GLANCE = 250; // Milliseconds. A second press within them was meant for the picture before.
let job = null;
let shown = null; // The picture on the screen, and the state of its form.
let upcoming = {};
let turn = Promise.resolve();
let zoom = 1;

// Calls that can change the picture go one at a time, so that a late reply never brings back an earlier one.
function act(action, values = {}, done = () => {}) {
  const picture = shown;
  turn = turn.then(async () => {
    if (["accept", "skip"].includes(action) && picture !== shown) return;
    try {
      const reply = await call(action, { name: shown?.name, ...(action === "undo" ? values() : values) });
      if (action !== "state" || $("problem").passes) $("problem").textContent = "";
      done();
      update(reply, ["accept", "skip", "undo"].includes(action));
    } catch (error) {
      if (error.status === 409) picture.again = true;
      Object.assign($("problem"), { textContent: error.message, passes: action === "state" });
    }
  });
  return turn;
}

function update(reply, moved) {
  job = reply.job;
  $("setup").hidden = Boolean(job);
  $("controls").hidden = !job;
  if (!job) return;
  const { picture, status } = reply;
  if (moved || picture?.name !== shown?.name || !picture) showPicture(picture, status);
  if (picture && !shown.filled && !shown.touched) showValues(picture, status);
  else if (picture?.suggestion && !shown.filled) offerLate(picture.suggestion);
  showStatus(status);
  if (status.upcoming && status.upcoming !== upcoming.name) {
    upcoming = { name: status.upcoming, page: call("page", { name: status.upcoming, page: 0 }).catch(() => null) };
  }
}

// The picture.

const nearby = new IntersectionObserver(
  (entries) => entries.filter((each) => each.isIntersecting).forEach((each) => each.target.fetch()),
  { root: $("pages"), rootMargin: "100%" },
);

function showPicture(picture, status) {
  shown = picture && { name: picture.name, by: status.model };
  $("viewer").hidden = $("accept").disabled = $("skip").disabled = !picture;
  $("values").replaceChildren();
  $("notes").textContent = picture ? "" : "No pictures are left. Press Train, or stop the command: your labels are saved.";
  nearby.disconnect();
  if (!picture) return;
  $("title").textContent = picture.title + (picture.pages > 1 ? ` (${picture.pages} pages)` : "");
  const own = shown;
  const pages = Array.from({ length: picture.pages }, (_, page) => {
    const image = make("img", { alt: `Page ${page + 1}` });
    const early = !page && upcoming.name === own.name && upcoming.page;
    image.onload = () => {
      image.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
      own.loaded ??= performance.now();
    };
    image.fetch = async () => {
      nearby.unobserve(image);
      try {
        image.src = ((await early) || (await call("page", { name: own.name, page }))).url;
      } catch (error) {
        image.alt = error.message;
      }
    };
    page ? nearby.observe(image) : image.fetch();
    return image;
  });
  $("pages").replaceChildren(...pages);
  $("pages").scrollTo(0, 0);
}

function setZoom(wanted, event) {
  const pages = $("pages"), box = pages.getBoundingClientRect();
  const [x, y] = event ? [event.clientX, event.clientY] : [box.left + box.width / 2, box.top + box.height / 2];
  const image = event?.target.closest("img") ?? pages.firstChild, before = image.getBoundingClientRect();
  zoom = Math.min(Math.max(wanted, 1), 12);
  pages.style.setProperty("--zoom", zoom);
  pages.classList.toggle("zoomed", zoom > 1);
  const after = image.getBoundingClientRect(), scale = after.width / before.width; // What is under the pointer stays.
  pages.scrollBy(after.left + (x - before.left) * scale - x, after.top + (y - before.top) * scale - y);
}

$("larger").onclick = () => setZoom(zoom * 1.5);
$("smaller").onclick = () => setZoom(zoom / 1.5);
$("pages").onclick = (event) => setZoom(zoom > 1 ? 1 : 2.5, event);
$("pages").onwheel = (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  setZoom(zoom * Math.exp(-event.deltaY / 300), event);
};
// A click on the picture or a button leaves the cursor in its field, and Enter with its meaning.
for (const element of document.querySelectorAll("#viewer, nav")) element.onmousedown = (event) => {
  if (event.target.closest("img, button")) event.preventDefault();
};

// The form. Each part of it is an element with a `read` that gives its value.

const seen = new IntersectionObserver(
  (entries) => entries.forEach((each) => (each.target.seen ||= each.isIntersecting)),
  { root: $("sheet"), threshold: 0.3 },
);

function showValues({ suggestion, undone }, status) {
  const notes = suggestion ? suggestion.notes : undone ? [] : ["The model is reading this picture."];
  $("notes").textContent = notes.join("\n");
  if (!suggestion && !undone && shown.form) return;
  const [value, suggested, by] = undone?.[2] ? undone : [suggestion?.value, suggestion?.value, status.model];
  const marks = { confidence: undone?.[2] ? {} : (suggestion?.confidence ?? {}), least: status.doubtful };
  const form = job.key === "label" ? choice(value, marks) : part(job.question || job.key, "", job.blank, value, marks);
  Object.assign(shown, { form, suggested: suggested ?? null, by, since: performance.now() });
  shown.filled = Boolean(suggestion || undone?.[2]);
  if (job.blank) form.querySelector("legend").remove();
  $("values").replaceChildren(form);
  $("sheet").scrollTo(0, 0);
  seen.disconnect();
  form.querySelectorAll("textarea").forEach((each) => seen.observe(each));
  const first = form.querySelector(".doubtful textarea") ?? form.querySelector("textarea") ?? $("sheet");
  first.focus();
}

// What a person has begun to type stays. The empty fields offer their values.
function offerLate({ value }) {
  $("notes").textContent = "The suggestion came after you began. Press Down in an empty field to take its value.";
  shown.form.late?.(value);
}

function part(name, pointer, blank, value, marks) {
  if (blank === null) return text(name, pointer, value, marks);
  const group = make("fieldset", {}, make("legend", {}, name));
  const inner = () => [...group.children].filter((each) => each.read);
  const isUntouched = () => value == null && pointer && [...group.querySelectorAll("textarea")].every((x) => !x.value);
  if (!Array.isArray(blank)) {
    const keys = Object.keys(blank), escaped = (key) => key.replaceAll("~", "~0").replaceAll("/", "~1");
    const own = (key) => (value && Object.hasOwn(value, key) ? value[key] : null);
    group.append(...keys.map((key) => part(key, `${pointer}/${escaped(key)}`, blank[key], own(key), marks)));
    const read = () => Object.fromEntries(inner().map((each, at) => [keys[at], each.read()]));
    group.late = (found) => inner().forEach((each, at) => each.late?.(found?.[keys[at]]));
    return Object.assign(group, { read: () => (value === null && isUntouched() && shown.filled ? null : read()) });
  }
  function entry(item, at, own) {
    const element = part(`${at + 1}`, `${pointer}/${at}`, blank[0], item, own);
    element.append(make("button", { onclick: () => (element.remove(), (shown.touched = true)) }, "Remove"));
    return element;
  }
  const add = make("button", {}, `Add to ${name}`);
  add.onclick = () => {
    add.before(entry(undefined, inner().length, { confidence: {} }));
    for (const each of add.previousSibling.querySelectorAll("textarea")) each.seen = shown.touched = true;
    add.previousSibling.querySelector("textarea")?.focus();
  };
  group.append(...(value ?? []).map((item, at) => entry(item, at, marks)), add);
  return Object.assign(group, { read: () => (isUntouched() && shown.filled ? null : inner().map((x) => x.read())) });
}

function text(name, pointer, value = null, { confidence, least }) {
  const given = value === null ? "" : typeof value === "string" ? value : JSON.stringify(value);
  const box = make("textarea", { value: given, rows: 1, dir: "auto", spellcheck: false, ariaLabel: name });
  const first = box.value, sure = confidence[pointer], hint = make("button", { className: "hint", tabIndex: -1, hidden: true });
  const heading = [make("b", {}, name), make("small", {}, percent(sure) + (sure < least ? " · check" : ""))];
  const element = make("div", { className: "value" }, make("label", {}, ...heading, box), hint);
  element.classList.toggle("doubtful", sure < least);
  const show = (found) => Object.assign(hint, { hidden: !found, value: found, textContent: `↓ ${found}` });
  async function offer() {
    const asked = box.value, reply = await call("hint", { pointer, text: asked }).catch(() => ({}));
    if (asked === box.value) show(reply.hint);
  }
  element.late = (found) => box.value || show(found?.toString());
  box.onfocus = () => box.select();
  box.oninput = () => {
    shown.touched = box.seen = hint.hidden = true;
    element.classList.toggle("corrected", box.value !== first);
    offer();
  };
  hint.onclick = () => {
    box.value = hint.value;
    box.oninput();
    box.focus();
  };
  box.onkeydown = (event) => {
    if (event.key !== "ArrowDown" || hint.hidden || event.isComposing) return;
    event.preventDefault();
    hint.onclick();
  };
  if (given) offer();
  return Object.assign(element, { read: () => (box.value === first ? value : box.value.trim()) });
}

function choice(value, { confidence, least }) {
  const other = make("input", { placeholder: "A new class", ariaLabel: "A new class" });
  const lines = [...new Set([...job.classes, ...(value ? [value] : [])])].map((label, at) => {
    const radio = make("input", { type: "radio", name: "class", value: label, checked: label === value });
    radio.oninput = () => (other.value = "");
    const sure = make("small", {}, label === value ? percent(confidence[""]) : "");
    return make("label", {}, radio, make("kbd", {}, at < 9 ? `${at + 1} ` : ""), label, sure);
  });
  const element = make("div", { className: "classes", oninput: () => (shown.touched = true) }, ...lines, other);
  element.classList.toggle("doubtful", confidence[""] < least);
  other.oninput = () => element.querySelectorAll(":checked").forEach((each) => (each.checked = false));
  requestAnimationFrame(() => element.querySelector(":checked")?.scrollIntoView({ block: "nearest" }));
  return Object.assign(element, { read: () => element.querySelector(":checked")?.value ?? other.value });
}

// Decisions. Nothing is accepted that has not been on the screen.

function accept() {
  if (!shown?.loaded || !(shown.filled || shown.touched)) return;
  if (!shown.touched && performance.now() - Math.max(shown.loaded, shown.since) < GLANCE) return;
  const unseen = [...shown.form.querySelectorAll("textarea")].find((each) => !each.seen);
  if (unseen) return unseen.scrollIntoView({ block: "start" }), unseen.focus();
  const { name, suggested, by, again = false } = shown;
  act("accept", { value: shown.form.read(), suggested, by, again }, () => decisions.push(name));
}

function skip() {
  const name = shown?.name;
  if (name) act("skip", {}, () => decisions.push(name));
}

const undo = () => act("undo", () => ({ which: decisions.at(-1) ?? null }), () => decisions.pop());

document.onkeydown = (event) => {
  if (!job || event.isComposing) return;
  const isDigit = job.key === "label" && /^[1-9]$/.test(event.key) && !event.target.matches("input:not([type])");
  const radio = isDigit && !event.ctrlKey && !event.metaKey && document.getElementsByName("class")[event.key - 1];
  const isAccept = event.key === "Enter" && !event.shiftKey && !event.target.matches("button, summary");
  const action = isAccept ? accept : radio ? () => radio.click() : event.ctrlKey && { ".": skip, ",": undo }[event.key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action();
};
Object.entries({ accept, skip, undo }).forEach(([id, action]) => ($(id).onclick = action));
["train", "stop", "unskip"].forEach((id) => ($(id).onclick = () => act(id)));
$("kind").oninput = () => ($("names").hidden = $("kind").value === "caption");
$("setup").onsubmit = (event) => {
  event.preventDefault();
  act("begin", { kind: $("kind").value, text: $("names").value });
};

// Progress.

function showStatus(status) {
  const { training, rounds, unreadable } = status, score = (value) => value?.toFixed(1) ?? "";
  const state = JSON.stringify(status);
  if ($("counts").state === state) return; // Or text could not be selected.
  $("counts").state = state;
  $("counts").textContent = `${status.labelled} labelled · ${status.left} left · ${status.ready} read ahead`;
  Object.assign($("unskip"), { hidden: !status.skipped, textContent: `Bring back ${status.skipped} skipped` });
  $("train").hidden = Boolean(training);
  $("stop").hidden = $("progress").hidden = !training;
  training?.share ? ($("progress").value = training.share) : $("progress").removeAttribute("value");
  $("doing").textContent = training?.line ?? "";
  $("failure").textContent = status.problem;
  const lines = rounds.map((x) => row("td", [x.name, x.labels, score(x.before), score(x.after), x.held_out, percent(x.accepted)]));
  const heading = row("th", ["Model", "Labels", `Before (${rounds[0]?.metric})`, "After", "Scored on", "Accepted"]);
  $("rounds").replaceChildren(...(lines.length ? [heading, ...lines] : []));
  $("model").textContent = `Suggestions come from ${status.path}. ${status.verdict}`;
  $("unreadable").hidden = !unreadable.length;
  $("unreadable").firstChild.textContent = `Files that cannot be read: ${unreadable.length}`;
  $("unreadable").lastChild.textContent = unreadable.join("\n");
}

addEventListener("pagehide", () => call("leave"));
while (true) {
  await act("state");
  await new Promise((resolve) => setTimeout(resolve, shown && !shown.filled ? 250 : 1000));
}
