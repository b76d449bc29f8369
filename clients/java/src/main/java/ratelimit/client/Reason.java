package ratelimit.client;

/** Why a call was denied. */
public enum Reason {
  /** The limit has no room at present. */
  LIMIT,
  /** The key is blocked. */
  BLOCKED,
  /** Too many units of a concurrency limit are held. */
  CONCURRENCY,
  /** The cost can never fit. */
  NEVER,
  /** The room is set aside for waiters ahead. */
  QUEUE,
  /** A policy that fails closed answered. */
  OUTAGE,
  /** There were more calls than could be decided in time. */
  OVERLOAD
}
