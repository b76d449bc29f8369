package ratelimit.client;

/** A wait could not end within its timeout. Nothing was charged. */
public final class WaitTimeoutException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  WaitTimeoutException(String message) {
    super(message, null);
  }
}
