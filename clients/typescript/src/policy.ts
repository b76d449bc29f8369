// What answers, and who is told, when the server cannot be asked.

import { inspect } from "node:util";

import type { StoreError } from "./errors.js";
import { Result } from "./gen/ratelimit/v1/result.js";

const LOG_INTERVAL_MS = 10_000;

export type Fail = "open" | "closed";
export type ErrorHandler = (error: StoreError) => unknown;

export function checkedFail(fail: unknown): Fail {
  if (fail !== "open" && fail !== "closed") {
    throw new TypeError(`ratelimit: fail must be "open" or "closed", not ${inspect(fail)}`);
  }
  return fail;
}

export function blindVerdict(fail: Fail, n: number): Result {
  if (n === 0) return Result.create({ allowed: false });
  if (fail === "open") return Result.create({ allowed: true, degraded: true });
  return Result.create({ degraded: true, failedClosed: true, retryAfter: { seconds: 1 } });
}

/** Hands failures to `onError`, or else logs them without flooding. A faulty handler changes no answer. */
export function reporter(onError: ErrorHandler | undefined): (error: StoreError) => void {
  if (onError !== undefined && typeof onError !== "function") {
    throw new TypeError("ratelimit: onError must be a function");
  }
  let loggedAt = -Infinity;
  const log = (message: string) => {
    if (performance.now() - loggedAt < LOG_INTERVAL_MS) return;
    loggedAt = performance.now();
    console.warn(`ratelimit: ${message}`);
  };
  const report = async (error: StoreError) => {
    try {
      if (onError) await onError(error);
      else log(error.message);
    } catch (fault) {
      log(`onError threw on "${error.message}": ${inspect(fault)}`);
    }
  };
  return (error) => void report(error);
}
