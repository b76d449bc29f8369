import { createHash } from "node:crypto";

import { MAX_TEXT_BYTES } from "./requests.js";

const SEPARATOR = "\x1f";
const DIGEST = "\x1e";
const CREDENTIAL =
  /^(?:[a-z0-9]+[-_.])*(?:authorization|authentication|auth|bearer|session(?:[-_]?id)?|(?:api|app|access|auth|client|license|private|secret|session|subscription)?key|[a-z0-9]*(?:token|secret|password|passcode|cookie|credentials?|signature|jwt))(?:[-_.]?(?:v[0-9]+|256|assertion|bin|header))*$/i;
const HIDDEN_PAIR = new RegExp(`^([\\w.-]+)${SEPARATOR}${DIGEST}(${DIGEST}[0-9a-f]{64})$`);

const isCredential = (name: string) => name.length <= 64 && name !== "generic_key" && CREDENTIAL.test(name);

/** A lone surrogate is spelt in three bytes like its neighbours, where `Buffer` would replace it. */
function bytesOf(character: string): Buffer {
  const point = character.charCodeAt(0);
  return character.isWellFormed()
    ? Buffer.from(character)
    : Buffer.of(0xed, 0x80 | ((point >> 6) & 0x3f), 0x80 | (point & 0x3f));
}

function digest(text: string): string {
  const bytes = text.isWellFormed() ? Buffer.from(text) : Buffer.concat(Array.from(text, bytesOf));
  return DIGEST + createHash("sha256").update(bytes).digest("hex");
}

function fitted(part: string): string {
  if (typeof part !== "string")
    throw new TypeError(`ratelimit: a key's part must be a string, not ${typeof part}`);
  // A credential's key, as a part of another, has the digest that it would have in clear.
  const [, name = "", hidden = ""] = HIDDEN_PAIR.exec(part) ?? [];
  if (isCredential(name)) return hidden;
  const isPlain = part !== "" && part.isWellFormed() && !part.includes(SEPARATOR) && !part.includes(DIGEST);
  const isShort = part.length <= 2 * MAX_TEXT_BYTES && Array.from(part).length <= MAX_TEXT_BYTES;
  return isPlain && isShort ? part : digest(part);
}

export function isKey(text: string): boolean {
  return text !== "" && Buffer.byteLength(text) <= MAX_TEXT_BYTES && text.isWellFormed();
}

/**
 * A valid key from any parts, however empty, long or odd. Different parts give different keys, and the same
 * ones as in every other client. Counted in pairs from the end, a part that follows the name of a credential,
 * such as "x-api-key", becomes a digest.
 */
export function buildKey(...parts: string[]): string {
  const texts = parts.map(fitted);
  if (isKey(texts.join(SEPARATOR))) {
    for (let index = texts.length - 1; index > 0; index -= 2) {
      const [name = "", value = ""] = texts.slice(index - 1, index + 1);
      if (isCredential(name) && !value.startsWith(DIGEST))
        texts[index] = DIGEST + digest(name + SEPARATOR + value);
    }
  }
  const key = texts.join(SEPARATOR);
  return isKey(key) ? key : (parts.length === 1 ? "" : DIGEST) + digest(key);
}
