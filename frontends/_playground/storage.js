// Keeps a tab's chat over a reload. Its text is in sessionStorage, which each tab has to itself.
// Its files are too large for that, and are in IndexedDB under ids that start with the time.
// A copied tab starts with the same chat, so tabs can share a file. Each records a hold on it, under
// a key that starts with the file's id, and the file is deleted when its last hold is released.
const CHAT = `foveal ${location.pathname}`;
const TAB = `foveal tab ${location.pathname}`;
const KEEP_MS = 7 * 24 * 3600 * 1000; // Nothing tells us when a tab is closed for good.

function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const database = (async () => {
  const request = indexedDB.open("foveal");
  request.onupgradeneeded = () => request.result.createObjectStore("files");
  return outcome(request);
})();

// Storage may be full or forbidden. The page works on, and a file says so when it is missed.
async function withFiles(use) {
  try {
    return await outcome(use((await database).transaction("files", "readwrite").objectStore("files")));
  } catch {
    return undefined;
  }
}

const holdKey = (id, tab) => `${id} held by ${tab}`;

// Return the id, and a promise of the file's copy. Given the file itself, a browser may store only
// its path. One that is too large to send or cannot be read is left to fail when it is sent.
function keepFile(file) {
  const id = `${Date.now()} ${Math.random()}`;
  const keepCopy = (bytes) => {
    const copy = new Blob([bytes], { type: file.type });
    withFiles((files) => {
      files.put(true, holdKey(id, tabId));
      return files.put(copy, id);
    });
    return copy;
  };
  return [id, file.size < LONGEST_BODY ? file.arrayBuffer().then(keepCopy, () => file) : file];
}

const keptFile = (id) => withFiles((files) => files.get(id));
const forgetOldFiles = () =>
  withFiles((files) => files.delete(IDBKeyRange.upperBound(`${Date.now() - KEEP_MS}`)));

// Hold the files of a restored chat. If it was stored without a tab's id, then other tabs may share
// its files without holding them, so the files get a second hold that stays until they are old.
function holdFiles(ids) {
  for (const id of ids) {
    withFiles((files) => {
      if (!previousTab) files.put(true, holdKey(id, "unknown"));
      return files.put(true, holdKey(id, tabId));
    });
  }
}

// This is one transaction, so no tab can take a hold between the count and the deletion.
function releaseFile(id) {
  return withFiles((files) => {
    files.delete(holdKey(id, tabId));
    const holds = files.count(IDBKeyRange.bound(holdKey(id, ""), holdKey(id, "\uffff")));
    holds.addEventListener("success", () => {
      if (holds.result === 0) files.delete(id);
    });
    return holds;
  });
}

// Store a value for this tab, and return whether that worked.
function keep(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function kept(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

const keepChat = (chat) => keep(CHAT, chat);
const keptChat = () => kept(CHAT);

// A copied tab inherits the stored id, so only a reload of a page that has ended may use it again.
// Taking a new id in doubt is safe, as the old holds then only keep the files for longer.
const previousTab = kept(TAB);
const wasReloaded = previousTab?.ended && performance.getEntriesByType("navigation")[0]?.type === "reload";
const tabId = wasReloaded ? previousTab.id : `${Math.random()}`;
keep(TAB, { id: tabId, ended: false });
addEventListener("pageshow", () => keep(TAB, { id: tabId, ended: false }));
addEventListener("pagehide", () => keep(TAB, { id: tabId, ended: true }));
