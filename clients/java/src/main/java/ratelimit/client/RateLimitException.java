package ratelimit.client;

/** The base of this package's errors. They are for mistakes and failures, never for a denial. */
public class RateLimitException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  RateLimitException(String message, Throwable cause) {
    super(message, cause);
  }
}
