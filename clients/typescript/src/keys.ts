import { createHash } from "node:crypto";

import { MAX_TEXT_BYTES } from "./requests.js";

const SEPARATOR = "\x1f";
const DIGEST = "\x1e";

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
  const isPlain = part !== "" && part.isWellFormed() && !part.includes(SEPARATOR) && !part.includes(DIGEST);
  const isShort = part.length <= 2 * MAX_TEXT_BYTES && Array.from(part).length <= MAX_TEXT_BYTES;
  return isPlain && isShort ? part : digest(part);
}

export function isKey(text: string): boolean {
  return text !== "" && Buffer.byteLength(text) <= MAX_TEXT_BYTES && text.isWellFormed();
}

/**
 * A valid key from any parts, however empty, long or odd. Different parts give different keys, and the same
 * ones as in every other client.
 */
export function buildKey(...parts: string[]): string {
  const key = parts.map(fitted).join(SEPARATOR);
  return isKey(key) ? key : (parts.length === 1 ? "" : DIGEST) + digest(key);
}
