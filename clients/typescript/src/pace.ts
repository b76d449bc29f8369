// Keeps waiters to their limit's rate while nobody keeps the real count.

import type { Result } from "./gen/ratelimit/v1/result.js";
import { nameOf, refillMs } from "./policy.js";
import type { Cost } from "./requests.js";
import { milliseconds } from "./results.js";

/** This client's waiters on one limiter and key. It holds nobody back before a real denial. */
export interface Line {
  waiters: number;
  /** When one may next go on a degraded admission. */
  next: number;
  msPerUnit: number;
}

/** One waiter's place in the line of each of its charges. */
export class Pace {
  readonly #lines: Map<string, Line>;
  readonly #places: { name: string; line: Line; n: number }[];

  constructor(lines: Map<string, Line>, charges: readonly Cost[]) {
    this.#lines = lines;
    this.#places = charges.map(({ limiter, key, n }) => {
      const name = nameOf(limiter, key);
      const line = lines.get(name) ?? { waiters: 0, next: 0, msPerUnit: 0 };
      lines.set(name, line);
      line.waiters++;
      return { name, line, n };
    });
  }

  /** Takes note of an answer that is not degraded. */
  hear(verdicts: readonly Result[], allowed: boolean): void {
    for (const [index, { line }] of this.#places.entries()) {
      const verdict = verdicts[index] as Result;
      line.next = performance.now() + milliseconds(verdict.retryAfter);
      if (!allowed) line.msPerUnit = refillMs(verdict) / Math.max(1, verdict.limit ?? 0);
    }
    if (allowed) this.claim();
  }

  /** Takes the next turn and gives 0, or else gives the time until that turn. */
  claim(): number {
    const now = performance.now();
    const pause = Math.max(0, ...this.#places.map(({ line }) => line.next - now));
    if (pause > 0) return pause;
    for (const { line, n } of this.#places) line.next = Math.max(line.next, now) + n * line.msPerUnit;
    return 0;
  }

  leave(): void {
    for (const { name, line } of this.#places) if (--line.waiters === 0) this.#lines.delete(name);
  }
}
