import type { Duration } from "./gen/google/protobuf/duration.js";
import type * as wire from "./gen/ratelimit/v1/result.js";

/** The answer to a check or a take. Like any object it is always truthy, so test `allowed`. */
export interface Result {
  readonly allowed: boolean;
  /** The burst, the capacity or the window's limit. 0 when the client's `fail` answered. */
  readonly limit: number;
  /** Whole units left: after the charge on an allowed take, otherwise untouched. */
  readonly remaining: number;
  /** Until the same call fits; may have a fraction. 0 when allowed, or when waiting cannot help. */
  readonly retryAfterMs: number;
  /** When the window resets, where the algorithm has such a time. */
  readonly resetAt: Date | undefined;
  /** A failure policy answered: the client's, or the limiter's on the server. */
  readonly degraded: boolean;
}

/** The answer to an all-or-nothing group. */
export interface MultiResult extends Pick<Result, "allowed" | "retryAfterMs" | "degraded"> {
  /** One for each charge, in order. On a denial, each is that limit's own, uncharged. */
  readonly results: readonly Result[];
  /** The names of the limiters that refused. */
  readonly deniedBy: readonly string[];
}

function milliseconds({ seconds, nanos }: Duration = { seconds: 0, nanos: 0 }): number {
  return seconds * 1e3 + nanos / 1e6;
}

export function resultOf({ allowed, limit, remaining, retryAfter, resetAt, degraded }: wire.Result): Result {
  return { allowed, limit, remaining, retryAfterMs: milliseconds(retryAfter), resetAt, degraded };
}

export function multiResultOf(limiters: readonly string[], verdicts: readonly wire.Result[]): MultiResult {
  const results = verdicts.map(resultOf);
  const waits = results.filter(({ allowed }) => !allowed).map(({ retryAfterMs }) => retryAfterMs);
  return {
    allowed: waits.length === 0,
    retryAfterMs: waits.includes(0) ? 0 : Math.max(0, ...waits),
    degraded: results.some(({ degraded }) => degraded),
    results,
    deniedBy: [...new Set(limiters.filter((_, index) => !results[index]?.allowed))],
  };
}
