package ratelimit.client;

/** What the client answers when the server cannot be reached, whatever the limiter says. */
public enum FailPolicy {
  /** Allows. */
  OPEN,
  /** Denies, and ends a wait with a {@link StoreException}. */
  CLOSED
}
