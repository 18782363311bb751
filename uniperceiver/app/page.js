// What the pages share. Every text reaches them as a text node or a value, and never as markup.
export const $ = (id) => document.getElementById(id);
export const tab = Math.random().toString(36).slice(2);
export const percent = (share, digits = 0) => (share == null ? "" : `${(100 * share).toFixed(digits)}%`);
export const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, `${cell}`)));

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export async function call(action, values = {}, file = "") {
  const body = new Blob([JSON.stringify({ action, tab, ...values }), "\n", file]);
  const response = await fetch("call", { method: "POST", body, keepalive: action === "leave" }).catch(() => null);
  if (!response) throw Error("The server does not answer. Start it again to go on.");
  const reply = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  if (!response.ok) throw Object.assign(Error(reply.error), { status: response.status });
  return reply;
}
