// IP addresses and networks, read and written as the other languages' middleware does.

import { isIPv4, isIPv6 } from "node:net";

const WRAPPED_HOST = /^(?:\[([^\]]+)\](?::\d+)?|([\d.]+):\d+)$/;
const CIDR = /^([^/]+)(?:\/(\d{1,3}))?$/;

export interface Address {
  bits: 32 | 128;
  value: bigint;
}

function joined(parts: string[], width: bigint, prefix = ""): bigint {
  return parts.reduce((value, part) => (value << width) | BigInt(prefix + part), 0n);
}

function parse(text: string): Address | undefined {
  if (isIPv4(text)) return { bits: 32, value: joined(text.split("."), 8n) };
  if (!isIPv6(text)) return undefined;
  // A URL rewrites a dotted ending in hexadecimal.
  const plain = new URL(`http://[${text.replace(/%.*/, "")}]`).hostname.slice(1, -1);
  const [head = [], tail = []] = plain.split("::").map((half) => half.split(":").filter(Boolean));
  const value = (joined(head, 16n, "0x") << BigInt(128 - 16 * head.length)) | joined(tail, 16n, "0x");
  return value >> 32n === 0xffffn ? { bits: 32, value: BigInt.asUintN(32, value) } : { bits: 128, value };
}

/** It may have a port or brackets. */
export function addressIn(endpoint = ""): Address | undefined {
  return parse(endpoint.trim().replace(WRAPPED_HOST, "$1$2"));
}

/** Gives the test of whether an address lies in that network, or undefined if the text names none. */
export function networkOf(cidr: string): ((address: Address) => boolean) | undefined {
  const [, host = "", length] = CIDR.exec(cidr) ?? [];
  const first = parse(host);
  const free = length === undefined ? 0 : (isIPv4(host) ? 32 : 128) - Number(length);
  if (!first || free < 0 || free > first.bits || BigInt.asUintN(free, first.value) !== 0n) return undefined;
  return ({ bits, value }) => bits === first.bits && (value ^ first.value) >> BigInt(free) === 0n;
}

/** One subscriber holds a whole /64 of IPv6, and can pick a new address in it for each request. */
export function keyOf({ bits, value }: Address): string {
  if (bits === 32) return [24n, 16n, 8n, 0n].map((shift) => (value >> shift) & 0xffn).join(".");
  const groups = [112n, 96n, 80n, 64n].map((shift) => ((value >> shift) & 0xffffn).toString(16));
  return `${groups.slice(0, groups.findLastIndex((group) => group !== "0") + 1).join(":")}::/64`;
}
