export const byId = (id) => document.getElementById(id);

/** Strings become text nodes, so nothing is ever read as markup. Falsy children are left out. */
export function element(tagAndClasses, properties, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function showProblem(message) {
  byId("problem").textContent = message;
}

export const addProblem = (message) => showProblem(`${byId("problem").textContent}\n${message}`.trim());
