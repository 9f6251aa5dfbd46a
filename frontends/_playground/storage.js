// Keeps a tab's chat over a reload. Its text is in sessionStorage, which each tab has to itself.
// Its files are too large for that, and are in IndexedDB under ids that start with the time.
const CHAT = `foveal ${location.pathname}`;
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

// Return the id, and a promise of the file's copy. Given the file itself, a browser may store only
// its path. One that is too large to send or cannot be read is left to fail when it is sent.
function keepFile(file) {
  const id = `${Date.now()} ${Math.random()}`;
  const keep = (bytes) => {
    const copy = new Blob([bytes], { type: file.type });
    withFiles((files) => files.put(copy, id));
    return copy;
  };
  return [id, file.size < LONGEST_BODY ? file.arrayBuffer().then(keep, () => file) : file];
}

const keptFile = (id) => withFiles((files) => files.get(id));
const forgetFile = (id) => withFiles((files) => files.delete(id));
const forgetOldFiles = () => forgetFile(IDBKeyRange.upperBound(`${Date.now() - KEEP_MS}`));

// Store the chat, and return whether that worked.
function keepChat(chat) {
  try {
    sessionStorage.setItem(CHAT, JSON.stringify(chat));
    return true;
  } catch {
    return false;
  }
}

function keptChat() {
  try {
    return JSON.parse(sessionStorage.getItem(CHAT));
  } catch {
    return null;
  }
}
