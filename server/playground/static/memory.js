// What outlasts a reload, in this tab only. Browsers that block cookies refuse storage too.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`sightserve-${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(`sightserve-${name}`, JSON.stringify(value));
  } catch {
    // The page works without it.
  }
}
