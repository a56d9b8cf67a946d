// Requests to the server, and the key that they carry. The status page and /docs share the key.

const KEY = "gradwire-key";
const TIMEOUT_MILLISECONDS = 8000;

export const storedKey = () => sessionStorage.getItem(KEY);
export const storeKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

// It never throws: the status is 0 if no answer came. The result is null if the key has changed
// meanwhile, so that a late reply cannot bring a forgotten key's data back on screen.
export async function request(method, path) {
  const key = storedKey();
  const reply = { ok: false, status: 0, body: { detail: "the server cannot be reached" } };
  try {
    const response = await fetch(path, {
      method,
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS),
    });
    const body = response.status === 204 ? null : await response.json();
    Object.assign(reply, { ok: response.ok, status: response.status, body });
  } catch {
    // A proxy's HTML error page ends up here too, and also means that the server is down.
  }
  return key === storedKey() ? reply : null;
}

// Asks main.js to poll now.
export const refresh = () => document.dispatchEvent(new Event("refresh"));
