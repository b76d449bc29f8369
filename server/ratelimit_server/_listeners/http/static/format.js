// Numbers, times and keys, as people read them.

const ESCAPED = "escaped:";
const SHARED = "(shared)";
const NOT_TYPED_BACK = /(?! )[\p{C}\p{Z}]|['\\]| {2}| $|^(?:[- ]|escaped:|\(shared\)$)/u;

/** The API sends 64-bit numbers as strings. */
export const count = (number) => BigInt(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, number) => total + Number(number), 0);
export const seconds = (duration) => parseFloat(duration);
export const sentence = (message) => message.replace(/^./, (first) => first.toUpperCase()).replace(/[^.?]$/, "$&.");

export const rate = (perSecond) =>
  `${perSecond.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 2 })}/s`;

/** Rounded up, so that waiting for the time shown is enough. */
export function span(length) {
  const units = [["day", 86_400], ["hour", 3600], ["minute", 60]];
  const [unit, size] = units.find(([, size]) => length >= 2 * size || length === size) ?? ["second", 1];
  return counted(Math.ceil(length / size), unit);
}

/** In the browser's time zone, with the date unless it is today. */
export function moment(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

export const lasting = (expiresAt) => `until ${expiresAt ? moment(expiresAt) : "it is cleared"}`;

/** The server's `key_text`, for the messages that come without one. */
export function keyText(key) {
  if (!NOT_TYPED_BACK.test(key)) return key;
  const encoded = (byte) => {
    const character = String.fromCharCode(byte);
    return /[\w.~/:@,=+-]/.test(character) ? character : `%${byte.toString(16).toUpperCase().padStart(2, "0")}`;
  };
  return ESCAPED + Array.from(new TextEncoder().encode(key), encoded).join("");
}

/** The reverse of `keyText`, or no key for the shared state. Any other text is a key as it stands. */
export function keyFromText(text) {
  if (text === SHARED) return undefined;
  try {
    const key = decodeURIComponent(text.slice(ESCAPED.length));
    return keyText(key) === text ? key : text;
  } catch {
    return text;
  }
}

/** A subject is any message with a `limiter` and a `key`. Without a key, it is the limiter's shared state. */
export const nameOf = (subject) => (subject.key ? (subject.keyText ?? keyText(subject.key)) : SHARED);
export const idOf = (subject) => JSON.stringify([subject.limiter, subject.key ?? ""]);
