package ratelimit.client;

/** A wait was asked for more units than the limit can ever hold. */
public final class ExceedsLimitException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  ExceedsLimitException(String message) {
    super(message, null);
  }
}
